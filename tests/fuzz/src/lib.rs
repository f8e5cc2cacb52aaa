//! Runs a fuzz target: a test in a module named `fuzz`, beside the parser that it feeds.
//!
//! Under `cargo test` a target gets its seeds and a fixed series of changes to them. Under `cargo xtask fuzz`
//! libFuzzer drives it. Keep an input that finds a fault as a seed.

pub fn text(seeds: &[&str], target: impl Fn(&str)) {
    let seeds: Vec<_> = seeds.iter().map(|seed| seed.as_bytes()).collect();
    bytes(&seeds, |input| target(&String::from_utf8_lossy(input)));
}

#[cfg(fuzzing)]
pub fn bytes(seeds: &[&[u8]], target: impl Fn(&[u8])) {
    let corpus = std::path::PathBuf::from(std::env::var_os("FUZZ_CORPUS").expect("run cargo xtask fuzz"));
    for (number, seed) in seeds.iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{number}")), seed).expect("cannot write the corpus");
    }
    let target = std::panic::AssertUnwindSafe(target);
    bolero::check!().for_each(|input: &[u8]| (*target)(input));
}

#[cfg(not(fuzzing))]
pub fn bytes(seeds: &[&[u8]], target: impl Fn(&[u8])) {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    const CHANGES: usize = 600;
    let mut random = StdRng::seed_from_u64(1);
    seeds.iter().for_each(|seed| target(seed));
    for seed in seeds.iter().cycle().take(CHANGES) {
        let mut input = seed.to_vec();
        for _ in 0..random.random_range(1..4) {
            let start = random.random_range(0..=input.len());
            let end = input.len().min(start + random.random_range(0..4));
            let donor = seeds[random.random_range(0..seeds.len())];
            match random.random_range(0..4) {
                0 => input.truncate(start),
                1 => input[start..end].fill_with(|| random.random()),
                2 => drop(input.splice(start..end, "é".bytes())),
                _ => drop(
                    input.splice(start..end, donor[random.random_range(0..=donor.len())..].iter().copied()),
                ),
            }
        }
        target(&input);
    }
}
