//! Steering on a virtual clock, against a model of a link and of what is sent over it.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

#[derive(Clone, Copy)]
struct Link {
    /// Packets a second.
    rate: f64,
    round_trip: f64,
    loss: f64,
    /// The rate to which UDP is policed.
    udp_rate: f64,
    upload_loss: f64,
    reach: Reach,
}

const CLEAN: Link = Link {
    rate: 4500.0,
    round_trip: 0.04,
    loss: 0.0,
    udp_rate: f64::MAX,
    upload_loss: 0.0,
    reach: Reach::Here(1),
};
const LOSSY: Link = Link { loss: 0.01, ..CLEAN };

#[derive(Clone, Copy)]
enum Traffic {
    Cubic,
    /// Fills the link whatever is lost, and pauses every ten seconds.
    Bbr,
    /// Video whose rate swings, and back from the receiver 50 packets a second of this size.
    Call(u64),
    Nothing,
}

struct World {
    random: StdRng,
    steering: Steering,
    memory: Memory,
    look: Look,
    way: Way,
    switches: u32,
    /// CUBIC's window, and since its last loss the window that it aims for and the time. `None` in slow start.
    window: f64,
    epoch: Option<(f64, f64)>,
    tokens: f64,
    seconds: f64,
}

impl World {
    fn new(seed: u64) -> Self {
        Self {
            random: StdRng::seed_from_u64(seed),
            steering: Steering::default(),
            memory: Memory::default(),
            look: Look::default(),
            way: Way::Udp,
            switches: 0,
            window: 10.0,
            epoch: None,
            tokens: 190.0,
            seconds: 0.0,
        }
    }

    /// Returns the part of the time that was bridged.
    fn run(&mut self, seconds: u32, link: Link, traffic: Traffic) -> f64 {
        let steps = seconds * 20;
        f64::from((0..steps).map(|_| u32::from(self.step(link, traffic) == Way::Bridged)).sum::<u32>())
            / f64::from(steps)
    }

    fn step(&mut self, link: Link, traffic: Traffic) -> Way {
        let step = LOOK.as_secs_f64();
        self.seconds += step;
        let rate = match traffic {
            Traffic::Cubic => {
                (self.window / link.round_trip).min(link.rate * if self.epoch.is_none() { 2.0 } else { 1.0 })
            }
            Traffic::Bbr if self.seconds % 10.0 > 9.72 => 4.0 / link.round_trip,
            Traffic::Bbr => link.rate,
            Traffic::Call(_) => 300.0 + 150.0 * self.seconds.sin(),
            Traffic::Nothing => {
                (self.window, self.epoch) = (10.0, None);
                0.0
            }
        };
        let packets = (rate * step + self.random.random::<f64>()) as u64;
        let mut lose = |loss: f64| (0..packets).filter(|_| self.random.random_bool(loss)).count() as u64;
        let (lost, lost_before) = (lose(link.loss), lose(link.upload_loss));
        let is_bridged = self.way == Way::Bridged;
        self.tokens =
            (self.tokens + link.udp_rate * step).min(190.0) - if is_bridged { 0.0 } else { packets as f64 };
        let is_policed = link.udp_rate < link.rate && self.tokens < 0.0;
        self.tokens = self.tokens.max(0.0);
        let overflows = self.window > 2.0 * link.rate * link.round_trip;
        self.adapt(overflows || lost_before > 0 || !is_bridged && (lost > 0 || is_policed), link);

        let (returned, size) = if let Traffic::Call(size) = traffic { (2, size) } else { (packets / 2, 104) };
        let look = &mut self.look;
        let add = |count: Count, packets, size| Count {
            packets: count.packets + packets,
            bytes: count.bytes + packets * size,
        };
        (look.sent, look.returned) = (add(look.sent, packets, 1320), add(look.returned, returned, size));
        if self.way != Way::Udp {
            look.acknowledgements += if size == 104 { returned } else { 0 };
            look.upload = Losses { sent: look.upload.sent + packets, lost: look.upload.lost + lost_before };
            look.download = Losses { sent: look.download.sent + packets, lost: look.download.lost + lost };
        }
        look.at = look.at + LOOK;
        (look.round_trip, look.reach, look.is_full) =
            (Duration::from_secs_f64(link.round_trip), link.reach, rate >= link.rate);
        let way = self.steering.steer(*look, &mut self.memory);
        self.switches += u32::from((way == Way::Bridged) != is_bridged);
        self.way = way;
        way
    }

    fn adapt(&mut self, sees_loss: bool, link: Link) {
        let trips = LOOK.as_secs_f64() / link.round_trip;
        match self.epoch {
            _ if sees_loss && self.epoch.is_none_or(|(_, at)| self.seconds - at >= link.round_trip) => {
                self.epoch = Some((self.window, self.seconds));
                self.window = (0.7 * self.window).max(2.0);
            }
            None => self.window *= trips.exp2(),
            Some((aim, at)) => {
                let cubic = aim + 0.4 * (self.seconds - at - (0.75 * aim).cbrt()).powi(3);
                self.window = cubic.max(self.window + 0.53 * trips);
            }
        }
    }
}

fn worlds() -> impl Iterator<Item = World> {
    (0..10).map(World::new)
}

#[test]
fn a_lossy_or_policed_link_is_bridged_soon_and_once() {
    let far = Link { round_trip: 0.3, loss: 0.005, ..CLEAN };
    let bad = Link { rate: 1800.0, round_trip: 0.12, loss: 0.03, ..CLEAN };
    let (policed, meshed) = (Link { udp_rate: 190.0, ..CLEAN }, Link { reach: Reach::Mesh, ..LOSSY });
    for (number, link) in [LOSSY, far, bad, policed, meshed].into_iter().enumerate() {
        let mut parts = Vec::new();
        for mut world in worlds() {
            parts.push(world.run(60, link, Traffic::Cubic));
            assert_eq!(world.switches, 1, "link {number}");
            match world.steering.why() {
                Why::Lossy { loss, .. } => {
                    assert!((0.5..2.0).contains(&(loss / link.loss)), "link {number}: {loss}")
                }
                why => assert!(
                    matches!(why, Why::Throttled { .. }) && link.loss == 0.0,
                    "link {number}: {why:?}"
                ),
            }
        }
        parts.sort_by(f64::total_cmp);
        assert!(parts[0] > 0.75 && parts[5] > 0.9, "link {number}: {parts:?}");
    }
}

#[test]
fn a_clean_link_never_leaves_the_kernel() {
    for (rate, round_trip) in [(4500.0, 0.04), (4500.0, 0.3), (900.0, 0.04), (150_000.0, 0.002)] {
        let (mut world, link) = (World::new(1), Link { rate, round_trip, ..CLEAN });
        for traffic in [Traffic::Cubic, Traffic::Nothing].repeat(3) {
            assert!((0..400).all(|_| world.step(link, traffic) == Way::Udp), "{rate} {round_trip}");
        }
    }
}

#[test]
fn bbr_is_left_alone() {
    for rate in [4500.0, 900.0] {
        assert_eq!(World::new(1).run(120, Link { rate, ..LOSSY }, Traffic::Bbr), 0.0);
    }
}

#[test]
fn a_call_is_never_bridged_though_a_transfer_just_was() {
    for (mut world, returned) in worlds().zip([232, 1200].into_iter().cycle()) {
        assert!(world.run(20, LOSSY, Traffic::Cubic) > 0.5);
        world.run(4, LOSSY, Traffic::Nothing);
        assert_eq!(world.run(120, LOSSY, Traffic::Call(returned)), 0.0);
    }
}

#[test]
fn the_next_transfer_is_bridged_from_its_start() {
    for mut world in worlds() {
        world.run(20, LOSSY, Traffic::Cubic);
        world.run(60, LOSSY, Traffic::Nothing);
        assert_eq!(world.way, Way::Udp);
        assert!(world.run(1, LOSSY, Traffic::Cubic) >= 0.9);
    }
}

#[test]
fn it_follows_a_link_that_turns_bad_and_good() {
    for mut world in worlds() {
        assert_eq!(world.run(30, CLEAN, Traffic::Cubic), 0.0);
        assert!(world.run(30, LOSSY, Traffic::Cubic) > 0.9);
        assert!(world.run(60, CLEAN, Traffic::Cubic) < 0.2);
        assert_eq!(world.switches, 2);
    }
}

#[test]
fn where_it_cannot_help_it_says_why_and_tries_seldom() {
    for mut world in worlds() {
        assert!(world.run(300, Link { upload_loss: 0.01, ..CLEAN }, Traffic::Cubic) < 0.15);
        assert!(matches!(world.steering.why(), Why::UploadLoses(_) | Why::Trying));
    }
    let mut world = World::new(1);
    assert_eq!(world.run(12, Link { reach: Reach::Nowhere, ..LOSSY }, Traffic::Cubic), 0.0);
    assert!(matches!(world.steering.why(), Why::NotConnected(_)), "{:?}", world.steering.why());
}
