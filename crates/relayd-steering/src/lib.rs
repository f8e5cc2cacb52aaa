//! Chooses between UDP and DERP for one direction of one endpoint.
//!
//! The relay steers what it sends on, and the client library what it sends to the relay. Neither sees a loss on its way out,
//! or can read the inner stream. So it tries:
//!
//! 1. It waits for a transfer that loss seems to hold back: large packets that are acknowledged, few in flight, at a rate
//!    that has fallen or is stuck. A full link keeps its rate level, and so does a stream of a fixed rate. A call has no acknowledgements.
//! 2. It bridges that. TCP then shows what the link loses, and the rate shows whether that helps.
//! 3. It stays for as long as the bridge is ahead of what UDP gave, or is still gaining.
//! 4. It remembers the outcome. The next transfer is bridged from its start, or is left alone for ever longer.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use relayd_common::Moment;

/// Between two looks at a busy endpoint.
pub const LOOK: Duration = Duration::from_millis(50);
/// Smaller packets stay on UDP, so that acknowledgements, keystrokes and voice never wait behind a lost segment.
pub const BULK_BYTES: usize = 400;
/// The largest WireGuard message that is taken for an acknowledgement. TCP's have 96 to 144 bytes.
pub const ACKNOWLEDGEMENT_BYTES: usize = 152;
/// A full packet in a tailnet.
const PACKET_BYTES: f64 = 1320.0;
/// A rate is measured over a round trip, within these bounds.
const SPAN: [Duration; 2] = [Duration::from_millis(150), Duration::from_secs(1)];
/// A shorter round trip counts as this. At the rates that it allows, the clients' DERP code is the limit.
const LEAST_ROUND_TRIP: Duration = Duration::from_millis(10);
/// CUBIC keeps this many packets in flight only where under 0.02% are lost.
const HEALTHY_FLIGHT: f64 = 128.0;
/// From this round trip on, a transfer that leaves slow start with fewer is tried at once.
const LONG_PATH: Duration = Duration::from_millis(200);
/// CUBIC cuts its rate to 0.7 at a loss, unless a queue at the bottleneck hides that.
const FALL: f64 = 0.8;
/// A transfer's first peak is slow start's, which overshoots a clean link about twice.
const FIRST_FALL: f64 = 0.45;
/// A later fall must last for this and a round trip, so that it is not BBR's pause to measure that.
const FALL_TIME: Duration = Duration::from_millis(300);
/// How far the bridge must be ahead of UDP: on a link that is seen to lose, and on any other.
const LEAD_WITH_LOSS: f64 = 1.2;
const LEAD: f64 = 1.5;
/// A link is lossy once it has lost something in so many of the last seconds.
const LOSSY_SECONDS: usize = 3;
const SECONDS: usize = 10;
/// So many packets in a row without a loss show that a link is clean.
const CLEAN_PACKETS: u64 = 3000;
/// The loss on a sender's own link from which that is what holds it back.
const UPLOAD_LOSS: f64 = 0.003;
/// How long the bridge may be neither ahead nor gaining, or 16 round trips if that is more. CUBIC is slow to recover.
const PATIENCE: Duration = Duration::from_secs(4);
/// A transfer that has been silent for this long, or for four round trips, has ended.
const SILENCE: Duration = Duration::from_secs(2);
/// The first and the longest pause after a try that gained nothing.
const PAUSE: [Duration; 2] = [Duration::from_secs(16), Duration::from_secs(256)];
/// How long an outcome is remembered.
const MEMORY: Duration = Duration::from_secs(10 * 60);
/// The half bridge is refused to a sender that loses this much below this many bytes a second.
const HALF_BRIDGE_LOSS: f64 = 0.01;
const HALF_BRIDGE_RATE: f64 = 6e6;

/// How one side's datagrams go to the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Way {
    #[default]
    Udp,
    /// By UDP, but each is looked at.
    Watched,
    /// The large ones go over DERP.
    Bridged,
}

/// All that is known of a direction at one time. Every count is a total.
#[derive(Clone, Copy, Debug, Default)]
pub struct Look {
    pub at: Moment,
    pub sent: Count,
    /// What the receiver has sent back, and how many of those a shard has seen to be short.
    pub returned: Count,
    pub acknowledgements: u64,
    /// From the sender to the receiver and back.
    pub round_trip: Duration,
    pub reach: Reach,
    /// On the receiver's link, and on the sender's.
    pub download: Losses,
    pub upload: Losses,
    /// On the receiver's link, towards the relay.
    pub returned_losses: Losses,
    /// Whether a queue stands on the receiver's link. What is lost then is BBR's own doing.
    pub is_full: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Count {
    pub packets: u64,
    pub bytes: u64,
}

impl Count {
    fn since(self, earlier: Self) -> Self {
        Self {
            packets: self.packets.saturating_sub(earlier.packets),
            bytes: self.bytes.saturating_sub(earlier.bytes),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Losses {
    pub sent: u64,
    pub lost: u64,
}

impl Losses {
    fn since(self, earlier: Self) -> Self {
        Self { sent: self.sent.saturating_sub(earlier.sent), lost: self.lost.saturating_sub(earlier.lost) }
    }

    /// A loss or two say nothing.
    fn part(self) -> f64 {
        if self.lost < 3 { 0.0 } else { self.lost as f64 / self.sent.max(self.lost) as f64 }
    }
}

/// Where DERP reaches the receiver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reach {
    #[default]
    Nowhere,
    /// At another server of the mesh.
    Mesh,
    /// By the connection of this generation.
    Here(u32),
}

/// Why a direction goes the way that it does. Rates are in bytes a second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Why {
    #[default]
    NotHeldBack,
    Trying,
    Lossy {
        loss: f64,
        before: f64,
        now: f64,
    },
    /// The bridge is faster though no loss is seen, as where UDP is policed.
    Throttled {
        before: f64,
        now: f64,
    },
    NoGain,
    /// The loss is on the sender's own link, before the relay.
    UploadLoses(f64),
    /// The receiver's link loses this much, and it has no DERP connection in this region.
    NotConnected(f64),
    /// The operator says so.
    Always,
}

/// What earlier transfers from one machine to another at one address have shown. It outlives their endpoints.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory(Option<(Moment, Outcome)>);

#[derive(Clone, Copy, Debug)]
enum Outcome {
    /// UDP gives this rate, and the bridge more.
    Gain(f64),
    NoGain {
        rate: f64,
        pause: Duration,
    },
}

impl Memory {
    fn recall(self, now: Moment) -> Option<(Duration, Outcome)> {
        self.0.map(|(at, outcome)| (now.since(at), outcome)).filter(|&(age, _)| age < MEMORY)
    }

    /// A try at a very different rate is another experiment, and need not wait as long.
    fn forbids(self, rate: f64, now: Moment) -> bool {
        let Some((age, Outcome::NoGain { rate: tried, pause })) = self.recall(now) else { return false };
        age < if (tried / 3.0..tried * 3.0).contains(&rate) { pause } else { pause / 4 }
    }

    fn note_no_gain(&mut self, rate: f64, now: Moment) {
        let pause = match self.recall(now) {
            Some((_, Outcome::NoGain { pause, .. })) => (pause * 2).min(PAUSE[1]),
            _ => PAUSE[0],
        };
        self.0 = Some((now, Outcome::NoGain { rate, pause }));
    }
}

#[derive(Debug, Default)]
pub struct Steering {
    recent: Recent,
    peak: Peak,
    attempt: Option<Attempt>,
    why: Why,
}

/// What a transfer's level is compared with.
#[derive(Debug, Default)]
struct Peak {
    /// When the transfer began, and the level that slow start reached.
    began: Option<Moment>,
    overshoot: f64,
    /// The highest level of the last few spans, when that was, and when the level was last near it.
    level: f64,
    at: Moment,
    near_at: Moment,
    /// Set once that is no longer the overshoot.
    has_settled: bool,
    /// The level at its last steep rise, and when that was.
    risen: (f64, Moment),
}

impl Peak {
    fn is_young(&self, look: Look) -> bool {
        self.began.is_none_or(|began| look.at.since(began) < 16 * span(look))
    }

    /// Says whether slow start, which doubles the level in each round trip, has just ended.
    fn has_just_stopped_doubling(&mut self, level: f64, look: Look) -> bool {
        if level > 1.4 * self.risen.0 {
            self.risen = (level, look.at);
        }
        self.is_young(look) && look.at.since(self.risen.1) > span(look) * 5 / 4
    }

    /// Says whether `level` has fallen.
    fn has_fallen_to(&mut self, level: f64, look: Look) -> bool {
        let (now, span) = (look.at, span(look));
        self.began.get_or_insert(now);
        let is_young = self.is_young(look);
        let has_expired =
            self.level > 0.0 && now.since(self.at) > if self.has_settled { 16 * span } else { 4 * span };
        self.has_settled |= has_expired || !is_young;
        if level >= self.level || has_expired {
            (self.level, self.at) = (level, now);
        }
        if level >= FALL * self.level {
            self.near_at = now;
        }
        self.overshoot = self.overshoot.max(level);
        (is_young && level < FIRST_FALL * self.overshoot)
            || (self.has_settled && now.since(self.near_at) >= FALL_TIME + look.round_trip)
    }
}

#[derive(Debug)]
struct Attempt {
    since: Moment,
    /// The rate at its start, and the most that the bridge has given.
    began_at: f64,
    best: f64,
    /// When it was last ahead or gaining, and last seen to be acknowledged.
    good_at: Moment,
    acknowledged_at: Option<Moment>,
    link: Quality,
    /// Whether a fall in its rate began it.
    has_fallen: bool,
    /// As last measured while the link had room.
    loss: f64,
    seconds: Seconds,
}

/// What the receiver's link has shown itself to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Quality {
    Unknown,
    Lossy,
    Clean,
}

impl Steering {
    pub fn why(&self) -> Why {
        self.why
    }

    /// Call it every [`LOOK`].
    pub fn steer(&mut self, look: Look, memory: &mut Memory) -> Way {
        self.recent.push(look);
        if self.attempt.is_none() {
            self.attempt = self.consider(look, *memory);
        }
        let Some(attempt) = &mut self.attempt else { return Way::Udp };
        let (goes_on, why) = attempt.judge(&self.recent, look, memory);
        let may_bridge = attempt.acknowledged_at.is_some() && look.reach != Reach::Nowhere;
        self.why = why;
        if !goes_on {
            (self.attempt, self.peak) = (None, Peak { began: Some(Moment::START), ..Peak::default() });
            return Way::Udp;
        }
        if may_bridge { Way::Bridged } else { Way::Watched }
    }

    /// For a sender on the half bridge, whose other choice is its own DERP connection. Returns its loss, if that is better.
    pub fn loses_on_half_bridge(&mut self, look: Look) -> Option<f64> {
        self.recent.push(look);
        let upload = look.upload.since(self.recent.oldest().upload);
        let is_slow = self.recent.rate() < HALF_BRIDGE_RATE;
        Some(upload.part()).filter(|&loss| is_slow && upload.lost >= 10 && loss >= HALF_BRIDGE_LOSS)
    }

    fn consider(&mut self, look: Look, memory: Memory) -> Option<Attempt> {
        let (now, span) = (look.at, span(look));
        let (level, latest) = (self.recent.level(span), self.recent.rate_over(span, self.recent.0.len() - 1));
        if !self.recent.is_bulk() {
            self.peak = Peak::default();
            return None;
        }
        let has_fallen = self.peak.has_fallen_to(level, look);
        // On a long path a fall takes seconds to show, and few links are so slow that they hold so little in flight.
        let is_stuck = self.peak.has_just_stopped_doubling(level, look) && look.round_trip >= LONG_PATH;
        // A transfer that has ended has fallen too.
        let is_held_back = (has_fallen || is_stuck) && latest > level / 4.0;
        // With large packets both ways, only the shard can tell two transfers from a call.
        if !self.recent.is_acknowledged() && !self.recent.is_two_way() {
            return None;
        }
        let (began_at, link) = match memory.recall(now) {
            Some((_, Outcome::Gain(before))) => (before, Quality::Lossy),
            _ => {
                let flight = level * round_trip(look) / PACKET_BYTES;
                if flight >= HEALTHY_FLIGHT || !is_held_back || memory.forbids(level, now) {
                    return None;
                }
                (level.max(self.recent.rate()), Quality::Unknown)
            }
        };
        Some(Attempt {
            since: now,
            began_at,
            best: 0.0,
            good_at: now,
            acknowledged_at: None,
            link,
            has_fallen,
            loss: 0.0,
            seconds: Seconds::default(),
        })
    }
}

impl Attempt {
    /// Says whether it goes on, and why.
    fn judge(&mut self, recent: &Recent, look: Look, memory: &mut Memory) -> (bool, Why) {
        let now = look.at;
        self.seconds.push(look);
        let is_clean = self.seconds.clean_packets() >= CLEAN_PACKETS;
        match self.link {
            // Its slow start ended early for some other reason, and it would have grown on UDP too.
            Quality::Unknown if is_clean && !self.has_fallen => {
                memory.note_no_gain(self.began_at, now);
                return (false, Why::NoGain);
            }
            Quality::Unknown if is_clean => self.link = Quality::Clean,
            Quality::Unknown if self.seconds.lossy() >= LOSSY_SECONDS => self.link = Quality::Lossy,
            Quality::Lossy
                if is_clean
                    && self.seconds.downloads().filter(|second| second.lost == 0).count() >= SECONDS - 2 =>
            {
                *memory = Memory::default();
                return (false, Why::NotHeldBack);
            }
            _ => {}
        }
        if self.link == Quality::Lossy && self.seconds.lossy() >= LOSSY_SECONDS {
            self.loss = self.seconds.download_loss();
        }
        let loss = self.loss;
        // A try that began early saw a rate that was still falling. Mathis's formula says where that ends.
        let before = self.began_at.min(1.22 * PACKET_BYTES / round_trip(look) / loss.sqrt());
        let upload_loss = self.seconds.whole(|look| look.upload);
        let is_beyond_reach = upload_loss >= UPLOAD_LOSS && loss == 0.0;

        let rate = recent.rate();
        let counts = look.reach != Reach::Nowhere && recent.oldest().at >= self.since && !is_beyond_reach;
        let is_ahead = counts && rate >= before * if loss > 0.0 { LEAD_WITH_LOSS } else { LEAD };
        if counts && rate > 1.1 * self.best {
            (self.best, self.good_at) = (rate, now);
        } else if is_ahead {
            self.good_at = now;
        }
        if recent.is_bulk() && recent.is_acknowledged() {
            self.acknowledged_at = Some(now);
        }
        // A gain without loss to explain it may be the sender's own doing, so it is not remembered.
        let is_here = matches!(look.reach, Reach::Here(_));
        if is_ahead && is_here && loss > 0.0 {
            memory.0 = Some((now, Outcome::Gain(before)));
        }

        let has_ended =
            now.since(self.acknowledged_at.unwrap_or(self.since)) > SILENCE.max(4 * look.round_trip);
        let has_failed = now.since(self.good_at) > PATIENCE.max(16 * look.round_trip)
            || (!is_ahead && self.link != Quality::Lossy && self.seconds.are_full());
        let has_gained = self.link == Quality::Lossy || self.best >= LEAD * before;
        if has_ended && !recent.is_bulk() && is_here && has_gained {
            return (false, Why::NotHeldBack);
        }
        if has_ended || has_failed {
            memory.note_no_gain(self.began_at, now);
            let why = match (look.reach, self.seconds.download_loss()) {
                _ if is_beyond_reach => Why::UploadLoses(upload_loss),
                (Reach::Nowhere, 0.0) => Why::NotHeldBack,
                (Reach::Nowhere, loss) => Why::NotConnected(loss),
                _ => Why::NoGain,
            };
            return (false, why);
        }
        match self.link {
            Quality::Lossy if is_ahead && loss > 0.0 => (true, Why::Lossy { loss, before, now: rate }),
            _ if is_ahead && now.since(self.since) > PATIENCE => (true, Why::Throttled { before, now: rate }),
            _ => (true, Why::Trying),
        }
    }
}

/// A look for each of the last seconds of an attempt. The last is the newest.
#[derive(Debug, Default)]
struct Seconds(VecDeque<Look>);

impl Seconds {
    fn push(&mut self, look: Look) {
        // Another connection has other counts.
        self.0.retain(|earlier| earlier.reach == look.reach);
        if self.0.back().is_none_or(|last| look.at.since(last.at) >= Duration::from_secs(1)) {
            if self.0.len() > SECONDS {
                self.0.pop_front();
            }
            self.0.push_back(look);
        }
    }

    fn downloads(&self) -> impl DoubleEndedIterator<Item = Losses> {
        self.0.iter().zip(self.0.iter().skip(1)).map(|(start, end)| end.download.since(start.download))
    }

    /// The link's own loss in each second that shows it. While the link is full, or its delay swings so that it seems
    /// to be, what the way back loses stands in, if that loses anything.
    fn own_losses(&self) -> impl Iterator<Item = Losses> {
        let loses_back = self.whole(|look| look.returned_losses) > 0.0;
        self.0.iter().zip(self.0.iter().skip(1)).filter_map(move |(start, end)| match end.is_full {
            false => Some(end.download.since(start.download)),
            true => loses_back.then(|| end.returned_losses.since(start.returned_losses)),
        })
    }

    /// Whether the link has been full of late and shows no loss of its own, so that there is nothing to gain.
    fn are_full(&self) -> bool {
        let full = self.0.iter().rev().take_while(|look| look.is_full).count();
        full >= LOSSY_SECONDS && self.lossy() == 0
    }

    fn lossy(&self) -> usize {
        self.own_losses().filter(|second| second.lost > 0).count()
    }

    /// Since the last second with a loss.
    fn clean_packets(&self) -> u64 {
        self.downloads().rev().take_while(|second| second.lost == 0).map(|second| second.sent).sum()
    }

    fn download_loss(&self) -> f64 {
        let add = |sum: Losses, second: Losses| Losses {
            sent: sum.sent + second.sent,
            lost: sum.lost + second.lost,
        };
        self.own_losses().fold(Losses::default(), add).part()
    }

    fn whole(&self, losses: fn(&Look) -> Losses) -> f64 {
        self.0
            .front()
            .zip(self.0.back())
            .map_or(0.0, |(first, last)| losses(last).since(losses(first)).part())
    }
}

/// In seconds.
fn round_trip(look: Look) -> f64 {
    look.round_trip.max(LEAST_ROUND_TRIP).as_secs_f64()
}

fn span(look: Look) -> Duration {
    look.round_trip.clamp(SPAN[0], SPAN[1])
}

/// The looks of the last second, or of two spans if that is longer. The last is the newest.
#[derive(Debug, Default)]
struct Recent(VecDeque<Look>);

impl Recent {
    fn push(&mut self, look: Look) {
        let kept = (2 * span(look)).max(Duration::from_secs(1));
        self.0.push_back(look);
        while self.0.get(1).is_some_and(|second| look.at.since(second.at) >= kept) {
            self.0.pop_front();
        }
    }

    fn oldest(&self) -> Look {
        self.0.front().copied().unwrap_or_default()
    }

    fn newest(&self) -> Look {
        self.0.back().copied().unwrap_or_default()
    }

    fn rate(&self) -> f64 {
        let (first, last) = (self.oldest(), self.newest());
        last.sent.since(first.sent).bytes as f64 / last.at.since(first.at).max(SPAN[0]).as_secs_f64()
    }

    /// Over the span that ends at the look in place `end`.
    fn rate_over(&self, span: Duration, end: usize) -> f64 {
        let last = &self.0[end];
        // Looks come a little late, which must not cost a whole one.
        let first = self.0.iter().find(|look| last.at.since(look.at) <= span + LOOK / 4).unwrap_or(last);
        last.sent.since(first.sent).bytes as f64 / span.as_secs_f64()
    }

    /// The highest rate of any span within the last two. A stream that is not paced sends one burst in each round
    /// trip, and a single span may cut that in half.
    fn level(&self, span: Duration) -> f64 {
        let now = self.newest().at;
        let ends = (0..self.0.len()).filter(|&end| now.since(self.0[end].at) <= span);
        ends.map(|end| self.rate_over(span, end)).fold(0.0, f64::max)
    }

    fn is_bulk(&self) -> bool {
        let sent = self.newest().sent.since(self.oldest().sent);
        sent.packets >= 8 && sent.bytes >= sent.packets * BULK_BYTES as u64
    }

    fn is_two_way(&self) -> bool {
        let returned = self.newest().returned.since(self.oldest().returned);
        returned.bytes > returned.packets * BULK_BYTES as u64
    }

    fn is_acknowledged(&self) -> bool {
        let (first, last) = (self.oldest(), self.newest());
        let (sent, returned) = (last.sent.since(first.sent), last.returned.since(first.returned));
        // The kernel counts only packets and bytes, with the Geneve header.
        let are_all_short = returned.bytes <= returned.packets * (ACKNOWLEDGEMENT_BYTES as u64 + 8);
        let count = if are_all_short {
            returned.packets
        } else {
            last.acknowledgements.saturating_sub(first.acknowledgements)
        };
        // A fast receiver acknowledges seldom, and no call has a hundred in a second.
        count * 8 >= sent.packets.max(1) || count >= 100
    }
}
