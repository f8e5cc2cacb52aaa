//! What is measured, and its confidence interval.

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    GbitPerCpuSecond,
    GbitPerSecond,
    SentGbitPerSecond,
    KpacketsPerSecond,
    BusyPercent,
    LossPercent,
    P50Ms,
    P99Ms,
    ProbeP99Ms,
    LoginCpuUs,
    FailedLogins,
    StormSeconds,
    LostPackets,
    AllocationsPerPacket,
    IdleCpuUsPerSecond,
    GrowthMib,
    TimesBase,
    TimesDerper,
}

impl Metric {
    pub fn label(self) -> &'static str {
        match self {
            Self::GbitPerCpuSecond => "Gbit/CPU s",
            Self::GbitPerSecond => "delivered Gbit/s",
            Self::SentGbitPerSecond => "sent Gbit/s",
            Self::KpacketsPerSecond => "kpackets/s",
            Self::BusyPercent => "busy %",
            Self::LossPercent => "loss %",
            Self::P50Ms => "p50 delay ms",
            Self::P99Ms => "p99 delay ms",
            Self::ProbeP99Ms => "light user's p99 ms",
            Self::LoginCpuUs => "CPU µs/login",
            Self::FailedLogins => "failed logins",
            Self::StormSeconds => "seconds",
            Self::LostPackets => "lost packets",
            Self::AllocationsPerPacket => "allocations/packet",
            Self::IdleCpuUsPerSecond => "CPU µs/s",
            Self::GrowthMib => "MiB more",
            Self::TimesBase => "× base case",
            Self::TimesDerper => "× derper",
        }
    }
}

/// Student's t at 97.5%, from one degree of freedom. The last is used for more, which widens the interval.
const STUDENT: [f64; 15] = [
    12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179, 2.160, 2.145, 2.131,
];

#[derive(Serialize)]
pub struct Estimate {
    pub mean: f64,
    /// Half the width of the 95% confidence interval. One sample has none.
    pub ci95: Option<f64>,
    samples: Vec<f64>,
}

impl Estimate {
    pub fn of(samples: impl Iterator<Item = f64>) -> Option<Self> {
        let samples: Vec<_> = samples.filter(|sample| sample.is_finite()).collect();
        let count = samples.len() as f64;
        let freedom = samples.len().checked_sub(1)?;
        let mean = samples.iter().sum::<f64>() / count;
        let squares: f64 = samples.iter().map(|sample| (sample - mean).powi(2)).sum();
        let student = STUDENT.iter().take(freedom).next_back();
        Some(Self { mean, ci95: student.map(|t| t * (squares / freedom as f64 / count).sqrt()), samples })
    }

    pub fn text(&self) -> String {
        let mean = self.mean;
        let places = places(self.mean);
        match self.ci95 {
            Some(half) => format!("{mean:.places$} ±{half:.places$}"),
            None => format!("{mean:.places$}"),
        }
    }
}

/// The decimal places that show three digits.
fn places(value: f64) -> usize {
    if value == 0.0 { 0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 6.0) as usize }
}
