//! The results as one HTML page that loads nothing else.

use crate::metric::Metric;
use crate::results::{Results, Table};

const STYLE: &str = "\
body{font:15px/1.45 system-ui,sans-serif;color:#1c2430;background:#fff;max-width:1140px;margin:2em auto;padding:0 1em}
h2{margin:1.6em 0 0;border-top:1px solid #d8dde4;padding-top:.8em}
dl{display:grid;grid-template-columns:max-content auto;gap:0 1em}dt{color:#5a6472}dd{margin:0}
svg{width:375px;max-width:100%;font-size:11px}.legend b{margin-right:1.2em}.failure{color:#b00020}
details{overflow-x:auto}table{border-collapse:collapse;font-size:13px;font-variant-numeric:tabular-nums}
td,th{padding:2px 10px;text-align:right;white-space:nowrap}tr:nth-child(even){background:#f3f5f8}";
/// Okabe and Ito's, which colour-blind readers can tell apart.
const COLOURS: [&str; 5] = ["#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00"];
/// The edges of the plotting area, in a picture of 375 by 250.
const LEFT: f64 = 50.0;
const RIGHT: f64 = 365.0;
const TOP: f64 = 30.0;
const BOTTOM: f64 = 200.0;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

pub fn render(results: &Results) -> String {
    let mut page = format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>\
         <title>relayd throughput</title><style>{STYLE}</style><h1>relayd throughput</h1><dl>"
    );
    page.extend(results.setting.iter().map(|(name, value)| format!("<dt>{name}<dd>{}", escape(value))));
    page += "</dl>";
    page.extend(results.failures.iter().map(|failure| format!("<p class=failure>{}", escape(failure))));
    page += "<ul>";
    page.extend(results.notes.iter().map(|note| format!("<li>{}", escape(note))));
    page += "</ul>";
    for table in results.sections.iter().filter(|table| !table.rows.is_empty()) {
        let mut relays: Vec<_> = results.relays.iter().copied().zip(COLOURS).collect();
        relays.retain(|(relay, _)| table.rows.iter().any(|row| row.relay == *relay));
        page += &format!("<h2 id={0}>{0}</h2><p>{1}<p class=legend>", table.name, escape(table.about));
        page.extend(relays.iter().map(|(relay, colour)| format!("<b style='color:{colour}'>● {relay}</b>")));
        page += "</p>";
        page.extend(table.plotted.iter().map(|&metric| plot(table, metric, &relays)));
        page += "<details open><summary>Figures</summary><table>";
        for (index, row) in table.cells().iter().enumerate() {
            page += "<tr>";
            page.extend(
                row.iter().map(|cell| format!("<{}>{}", if index == 0 { "th" } else { "td" }, escape(cell))),
            );
        }
        page += "</table></details>\n";
    }
    page
}

/// Lines for a series and bars otherwise, with the confidence intervals as whiskers.
fn plot(table: &Table, metric: Metric, relays: &[(&str, &str)]) -> String {
    let mut cases: Vec<_> = table.rows.iter().map(|row| row.case).collect();
    cases.dedup();
    let slot = (RIGHT - LEFT) / cases.len() as f64;
    let centre = |case: usize| LEFT + slot * (case as f64 + 0.5);
    // A wide interval is cut off at the top, or it would flatten the means.
    let reach = table.rows.iter().filter_map(|row| row.metrics.get(&metric));
    let highest = reach.map(|e| e.mean + e.ci95.unwrap_or(0.0).min(e.mean / 2.0)).fold(0.0, f64::max);
    let step = if highest > 0.0 { round_up(highest / 5.0) } else { 1.0 };
    let steps = (highest / step).ceil().max(1.0);
    let y = |value: f64| BOTTOM - (BOTTOM - TOP) * (value / step / steps).clamp(0.0, 1.0);

    let mut svg = format!(
        "<svg viewBox='0 0 375 250' role=img><title>{0}</title>\
         <text x={LEFT} y=16 font-weight=bold font-size=13>{0}</text>\
         <text x={1} y=236 text-anchor=middle>{2}</text>",
        metric.label(),
        LEFT.midpoint(RIGHT),
        table.axis.unwrap_or_default(),
    );
    let places = (-step.log10().floor()).max(0.0) as usize;
    for value in (0..=steps as usize).map(|tick| tick as f64 * step) {
        let (x, y) = (LEFT - 6.0, y(value));
        svg += &format!(
            "<path d='M{LEFT} {y:.1}H{RIGHT}' stroke='#e1e5ea'/>\
             <text x={x} y={y:.1} dy=4 text-anchor=end>{value:.places$}</text>"
        );
    }
    let slant =
        if cases.len() > 5 { "text-anchor=end transform='rotate(-30)'" } else { "text-anchor=middle" };
    for (index, case) in cases.iter().enumerate() {
        svg += &format!("<g transform='translate({:.1} 216)'><text {slant}>{case}</text></g>", centre(index));
    }
    let width = if table.axis.is_some() { 4.0 } else { (0.8 * slot / relays.len() as f64).min(40.0) };
    for (place, &(relay, colour)) in relays.iter().enumerate() {
        let mut line = String::new();
        for (index, &case) in cases.iter().enumerate() {
            let row = table.rows.iter().find(|row| (row.case, row.relay) == (case, relay));
            let Some(estimate) = row.and_then(|row| row.metrics.get(&metric)) else { continue };
            let x = centre(index) + width * (place as f64 + 0.5 - relays.len() as f64 / 2.0);
            let half = estimate.ci95.unwrap_or(0.0);
            let [low, mean, high] = [-half, 0.0, half].map(|offset| y(estimate.mean + offset));
            let (mark, whisker) = if table.axis.is_some() {
                line += &format!("{x:.1},{mean:.1} ");
                (format!("<circle cx={x:.1} cy={mean:.1} r=3 fill='{colour}'/>"), colour)
            } else {
                let bar = format!("M{x:.1} {}V{mean:.1}", BOTTOM + 1.0);
                (format!("<path d='{bar}' stroke='{colour}' stroke-width='{:.1}'/>", width - 1.0), "#1c2430")
            };
            svg += &format!(
                "<g><title>{relay}, {case}: {}</title>{mark}<path d='M{x:.1} {low:.1}V{high:.1}' stroke='{whisker}'/></g>",
                estimate.text()
            );
        }
        svg += &format!("<polyline points='{line}' fill=none stroke='{colour}' stroke-width='1.5'/>");
    }
    svg + "</svg>"
}

/// To 1, 2 or 5 times a power of ten.
fn round_up(value: f64) -> f64 {
    let power = 10f64.powf(value.log10().floor());
    [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= value).unwrap_or(10.0) * power
}
