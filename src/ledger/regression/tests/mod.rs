//! `MFUD_SEEDS=100 cargo test regression -- --nocapture` prints how often the detector is right.

mod causes;
mod lifetime;
mod parts;
mod rates;
mod shapes;
mod trainer;

use rand::SeedableRng;
use rand::rngs::StdRng;

/// Asserts that `trial` holds for `percent` of the seeds. Ten run by default, and the count is rounded down.
#[track_caller]
#[allow(clippy::disallowed_methods, reason = "only the number of seeds comes from outside")]
fn holds_for_seeds(claim: &str, percent: usize, trial: impl Fn(StdRng) -> bool) {
    let seeds: usize = std::env::var("MFUD_SEEDS").map_or(10, |seeds| seeds.parse().expect("MFUD_SEEDS is a number"));
    let held = (0..seeds as u64).filter(|&seed| trial(StdRng::seed_from_u64(seed))).count();
    println!("{held} of {seeds} seeds: {claim}");
    assert!(held >= percent * seeds / 100, "{claim}");
}
