use rand::SeedableRng;
use rand::rngs::StdRng;
use rand_distr::{Distribution, StandardNormal};

use super::estimate::Estimate;
use super::windows::{WindowSums, merge};
use crate::ledger::Fraction;
use crate::text::units::{date, duration, significant};

/// A node's windows, each as its step and the time at which it closed.
fn node(windows: &[(u64, f64)]) -> Vec<WindowSums> {
    windows
        .iter()
        .map(|&(step, time)| WindowSums { boundary: step, step, time, ranks: 1, ..WindowSums::default() })
        .collect()
}

#[test]
fn a_window_that_one_node_missed_before_a_rewind_stays_alone() {
    let whole = node(&[(10, 1.0), (20, 2.0), (30, 3.0), (20, 9.1), (30, 10.1)]);
    let crashed_first = node(&[(10, 1.0), (20, 2.0), (20, 9.0), (30, 10.0)]);
    let merged: Vec<_> = merge(vec![crashed_first, whole]).iter().map(|window| (window.step, window.ranks)).collect();
    assert_eq!(merged, [(10, 2), (20, 2), (30, 1), (20, 2), (30, 2)]);
}

/// 200 windows around `level`, with 2% noise that is correlated (0.5) from one to the next.
fn noisy_run(level: f64, random: &mut StdRng) -> Estimate {
    let mut noise = 0.0;
    let windows = (0..200).map(|_| {
        let fresh: f64 = StandardNormal.sample(random);
        noise = 0.5 * noise + 0.75_f64.sqrt() * fresh;
        WindowSums { mfu: Fraction { top: level * (1.0 + 0.02 * noise), bottom: 1.0 }, ..WindowSums::default() }
    });
    Estimate::of(&windows.collect::<Vec<_>>().iter().collect::<Vec<_>>(), |window| window.mfu)
}

#[test]
fn a_ratios_interval_holds_the_truth_about_95_times_in_100() {
    let mut random = StdRng::seed_from_u64(1);
    let ratios = (0..1000).map(|_| noisy_run(0.36, &mut random).over(noisy_run(0.4, &mut random)));
    let held = ratios.filter(|ratio| (ratio.value.unwrap() - 0.9).abs() <= ratio.margin.unwrap()).count();
    assert!((940..=985).contains(&held), "{held}");
}

#[test]
fn quantities_read_well_at_every_size() {
    assert_eq!(
        [0.0, 0.012_54, 1.5, 10.0, 99.99, 8192.0].map(significant),
        ["0", "0.0125", "1.5", "10", "100", "8,192"]
    );
    assert_eq!([0.25, 723.0, 94_200.0].map(duration), ["0.25 s", "12 min 3 s", "26 h 10 min"]);
    assert_eq!([-1.0, 1e300, f64::NAN].map(date), [None, None, None]);
}
