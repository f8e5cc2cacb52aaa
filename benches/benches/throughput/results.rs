//! The results as data, which is also the JSON, and as a text table.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::metric::{Estimate, Metric};
use crate::plan::Section;
use crate::server::Contender;
use crate::trial::Sample;

/// By section, case and relay: a sample for each round, which is empty if the run failed.
pub type Samples<'a> = BTreeMap<(&'a str, &'a str, &'a str), Vec<Sample>>;

#[derive(Serialize)]
pub struct Results<'a> {
    pub setting: BTreeMap<&'static str, String>,
    pub notes: Vec<String>,
    pub failures: Vec<String>,
    pub relays: Vec<&'static str>,
    pub sections: Vec<Table<'a>>,
}

#[derive(Serialize)]
pub struct Table<'a> {
    pub name: &'static str,
    pub about: &'static str,
    pub axis: Option<&'static str>,
    #[serde(skip)]
    pub plotted: &'static [Metric],
    pub rows: Vec<Row<'a>>,
}

#[derive(Serialize)]
pub struct Row<'a> {
    pub case: &'a str,
    pub relay: &'static str,
    pub metrics: BTreeMap<Metric, Estimate>,
}

impl<'a> Table<'a> {
    pub fn new(section: &'a Section, relays: &[&'static str], samples: &Samples<'a>) -> Self {
        let series = |case: &'a str, relay: &'a str, metric: Metric| {
            let rounds = samples.get(&(section.name, case, relay)).into_iter().flatten();
            rounds.map(move |sample| sample.get(&metric).copied().unwrap_or(f64::NAN))
        };
        let row = |case: &'a str, relay: &'static str| {
            // Within each round, so that the machine's drift cancels.
            let ratio = |other_case, other_relay| {
                let own = series(case, relay, section.metrics[0]);
                Estimate::of(own.zip(series(other_case, other_relay, section.metrics[0])).map(|(a, b)| a / b))
            };
            let base = section.base.filter(|&base| base != case).and_then(|base| ratio(base, relay));
            let derper = ratio(case, Contender::DERPER).filter(|_| relay != Contender::DERPER);
            let metrics = (section.metrics.iter())
                .map(|&metric| (metric, Estimate::of(series(case, relay, metric))))
                .chain([(Metric::TimesBase, base), (Metric::TimesDerper, derper)])
                .filter_map(|(metric, estimate)| Some((metric, estimate?)));
            Row { case, relay, metrics: metrics.collect() }
        };
        let mut rows = Vec::new();
        for case in &section.cases {
            rows.extend(
                relays.iter().map(|&relay| row(&case.name, relay)).filter(|row| !row.metrics.is_empty()),
            );
        }
        Self { name: section.name, about: section.about, axis: section.axis, plotted: section.metrics, rows }
    }

    /// The heading, and then each row.
    pub fn cells(&self) -> Vec<Vec<String>> {
        let mut columns = [self.plotted, &[Metric::TimesBase, Metric::TimesDerper]].concat();
        columns.retain(|metric| self.rows.iter().any(|row| row.metrics.contains_key(metric)));
        let heading =
            [self.axis.unwrap_or("case"), "relay"].into_iter().chain(columns.iter().map(|m| m.label()));
        let rows = self.rows.iter().map(|row| {
            let figures = columns.iter().map(|metric| row.metrics.get(metric).map(Estimate::text));
            [row.case.into(), row.relay.into()]
                .into_iter()
                .chain(figures.map(Option::unwrap_or_default))
                .collect()
        });
        std::iter::once(heading.map(String::from).collect()).chain(rows).collect()
    }
}

impl Results<'_> {
    pub fn print(&self) {
        for table in &self.sections {
            println!("\n{}: {}", table.name, table.about);
            let cells = table.cells();
            let width =
                |column: usize| cells.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
            for row in &cells {
                let padded =
                    row.iter().enumerate().map(|(column, cell)| format!("  {cell:>0$}", width(column)));
                println!("{}", padded.collect::<String>().trim_end());
            }
        }
        println!();
        self.setting.iter().for_each(|(name, value)| println!("{name}: {value}"));
        self.notes.iter().chain(&self.failures).for_each(|line| println!("{line}"));
    }
}
