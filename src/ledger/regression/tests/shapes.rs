//! Runs shaped like real ones, from their reports to the verdict. Steps take 4 s unless a test says otherwise.

use rand::RngExt;
use rand::rngs::StdRng;
use rand_distr::StandardNormal;

use super::holds_for_seeds;
use super::trainer::{HEALTHY, Step, Trainer, slower, waits};
use crate::finding::Cause::{DataWait, Padding, Unknown};

const OPEN: bool = true;
const OVER: bool = false;

#[track_caller]
fn holds(claim: &str, log_every: u64, noise: f64, trial: impl Fn(&mut Trainer) -> bool) {
    let claim = format!("log_every {log_every}, noise {noise}: {claim}");
    holds_for_seeds(&claim, 90, |random| trial(&mut Trainer::new(random, log_every, noise)));
}

/// Eight documents of lognormal lengths, padded to the longest. A fifth of the usual step does not depend on them.
fn padded(sigma: f64, random: &mut StdRng) -> Step {
    let lengths: [f64; 8] = std::array::from_fn(|_| 500.0 * (sigma * random.sample::<f64, _>(StandardNormal)).exp());
    let (sum, longest) = (lengths.iter().sum::<f64>(), lengths.into_iter().fold(0.0, f64::max));
    let (batch, squares) = (longest / 1500.0, lengths.iter().map(|length| length * length).sum::<f64>());
    Step { batch, pace: 0.8 + 0.2 / batch, fill: sum / (8.0 * longest), length: squares / sum, wait: 0.0 }
}

#[test]
fn periodic_stalls_are_one_regression_while_they_last() {
    for (every, wait, noise) in [(4, 4.0, 0.01), (30, 30.0, 0.01), (4, 0.8, 0.03), (12, 3.0, 0.05)] {
        holds(&format!("each {every}th step waits for {wait} steps"), 1, noise, |run| {
            run.keep(200, HEALTHY).train(900, |step, _| waits(if step % every == 0 { wait } else { 0.0 }));
            run.told(&[(DataWait, OPEN)]) && run.keep(250, HEALTHY).told(&[(DataWait, OVER)])
        });
    }
}

#[test]
fn random_stalls_are_one_regression_while_they_last() {
    for (chance, wait, log_every, noise) in
        [(0.2, 4.0, 1, 0.01), (0.6, 1.0, 1, 0.01), (0.2, 10.0, 10, 0.05), (0.6, 3.0, 10, 0.03)]
    {
        holds(&format!("{chance} of the windows wait for {wait} steps"), log_every, noise, |run| {
            let stalls = |step, random: &mut StdRng| step % log_every == 0 && random.random_bool(chance);
            run.keep(150 * log_every, HEALTHY);
            run.train(1000 * log_every, |step, random| waits(if stalls(step, random) { wait } else { 0.0 }));
            run.told(&[(DataWait, OPEN)]) && run.keep(150 * log_every, HEALTHY).told(&[(DataWait, OVER)])
        });
    }
    holds("0.3 of the steps wait, for anything up to 8 steps", 1, 0.02, |run| {
        let wait = |random: &mut StdRng| if random.random_bool(0.3) { random.random_range(0.0..8.0) } else { 0.0 };
        run.keep(150, HEALTHY).train(1000, |_, random| waits(wait(random))).told(&[(DataWait, OPEN)])
    });
}

#[test]
fn stalls_that_a_run_always_had_or_has_thrice_are_no_regression() {
    // The first steps of some runs are free of stalls by chance, and those runs do get slower.
    holds_for_seeds("log_every 1, noise 0.01: one step in five has always waited", 85, |random| {
        let mut run = Trainer::new(random, 1, 0.01);
        run.train(1000, |_, random| waits(if random.random_bool(0.2) { 2.0 } else { 0.0 })).told(&[])
    });
    holds("each 50th step has always taken a minute", 1, 0.01, |run| {
        run.train(800, |step, _| slower(if step % 50 == 49 { 15.0 } else { 1.0 })).told(&[])
    });
    holds("three steps take ten minutes each", 1, 0.01, |run| {
        run.train(600, |step, _| slower(if [200, 230, 260].contains(&step) { 150.0 } else { 1.0 })).told(&[])
    });
}

#[test]
fn the_noise_of_padding_hides_no_other_cause() {
    for (sigma, share) in [(0.8, 1.0 / 3.0), (1.1, 1.0 / 3.0), (0.5, 0.15)] {
        holds(&format!("padded lengths of sigma {sigma}, then {share:.2} of the time goes to data"), 1, 0.01, |run| {
            let starved = |step: Step| Step { wait: step.batch * step.pace * share / (1.0 - share), ..step };
            run.train(1000, |_, random| padded(sigma, random)).told(&[])
                && run.train(100, |_, random| starved(padded(sigma, random))).told(&[(DataWait, OPEN)])
                && run.train(400, |_, random| starved(padded(sigma, random))).told(&[(DataWait, OPEN)])
        });
    }
    holds("padded lengths, then half as many real tokens", 1, 0.01, |run| {
        let emptier = |step: Step| Step { fill: step.fill / 2.0, ..step };
        run.train(300, |_, random| padded(0.8, random));
        run.train(300, |_, random| emptier(padded(0.8, random))).told(&[(Padding, OPEN)])
    });
}

#[test]
fn a_workload_is_blamed_only_if_it_changed_with_the_drop() {
    for (log_every, noise, later) in [(10, 0.01, 3000), (1, 0.03, 50)] {
        holds(&format!("the batch doubles, and {later} steps later all slow by 40%"), log_every, noise, |run| {
            let doubled = Step { batch: 2.0, ..HEALTHY };
            run.keep(150 * log_every, HEALTHY)
                .keep(later, doubled)
                .keep(100 * log_every, Step { pace: 1.4, ..doubled });
            run.told(&[(Unknown, OPEN)])
        });
    }
    holds("padded lengths, then all steps slow by 40%", 1, 0.01, |run| {
        let slowed = |step: Step| Step { pace: 1.4 * step.pace, ..step };
        run.train(300, |_, random| padded(0.8, random));
        run.train(400, |_, random| slowed(padded(0.8, random))).told(&[(Unknown, OPEN)])
    });
}

#[test]
fn neither_long_windows_nor_short_steps_delay_a_verdict() {
    for (pace, noise) in [(2.0, 0.01), (1.15, 0.05)] {
        holds(&format!("steps {pace} times as long are flagged within 120 steps"), 500, noise, |run| {
            run.keep(3000, HEALTHY).keep(120, slower(pace)).told(&[(Unknown, OPEN)])
        });
    }
    for log_every in [1, 10, 500] {
        holds("after 10 s of 20 ms steps, a drop of a third is flagged within 5 s", log_every, 0.05, |run| {
            run.step_seconds = 0.02;
            run.keep(500, HEALTHY).keep(166, slower(1.5)).told(&[(Unknown, OPEN)])
        });
    }
}

#[test]
fn the_end_of_a_passing_gain_is_no_regression() {
    for (gain, steps, log_every, noise) in [(0.05, 600, 1, 0.01), (0.05, 600, 10, 0.01), (0.06, 1000, 10, 0.03)] {
        holds(&format!("{gain} faster for {steps} steps, after 5,000"), log_every, noise, |run| {
            run.keep(5000, HEALTHY).keep(steps, slower(1.0 / (1.0 + gain))).keep(400 * log_every, HEALTHY).told(&[])
        });
    }
}

#[test]
fn one_regression_does_not_hide_the_next() {
    for (first, second, noise) in [(1.064, 2.0, 0.01), (1.15, 1.6, 0.04)] {
        holds(&format!("steps {first} times as long, later {second} times"), 10, noise, |run| {
            run.keep(1500, HEALTHY).keep(1000, slower(first)).keep(1000, slower(second));
            run.told(&[(Unknown, OVER), (Unknown, OPEN)])
        });
    }
    holds("a wait for data gives way to slow steps of the same cost", 10, 0.02, |run| {
        run.keep(1500, HEALTHY).keep(500, waits(0.5)).keep(500, slower(1.5)).told(&[(DataWait, OVER), (Unknown, OPEN)])
    });
}

#[test]
fn a_run_that_is_slower_for_good_is_accepted() {
    for (name, every, wait) in [("all steps wait", 1, 0.25), ("each 4th step waits", 4, 1.0)] {
        holds(&format!("{name}, and that is accepted after an hour"), 1, 0.02, |run| {
            run.rules.accept_after = Some(3600.0);
            let step_of = |step, _: &mut StdRng| waits(if step % every == 0 { wait } else { 0.0 });
            let near = |mfu: f64, expected: f64| (mfu / expected - 1.0).abs() < 0.02;
            run.keep(200, HEALTHY).train(700, step_of).told(&[(DataWait, OPEN)])
                && run.train(400, step_of).told(&[(DataWait, OVER)])
                && run.regressions().iter().all(|it| it.accepted && near(it.baseline, 0.4))
                && near(run.detector.baseline(None).unwrap(), 0.32)
        });
    }
}

#[test]
fn short_or_routine_spells_do_not_flap() {
    holds("1 ms steps, three times as long for 0.1 s in about every 3 s", 10, 0.05, |run| {
        run.step_seconds = 0.001;
        let mut left = 0_u32;
        let spells = |_, random: &mut StdRng| {
            left = if random.random_ratio(1, 3000) { 33 } else { left.saturating_sub(1) };
            slower(if left > 0 { 3.0 } else { 1.0 })
        };
        run.train(40_000, spells).told(&[])
    });
    for (pace, noise) in [(1.08, 0.01), (1.25, 0.04)] {
        holds(&format!("5 windows in 100 take {pace} times as long, and at last all do"), 10, noise, |run| {
            let saves = |step, _: &mut StdRng| slower(if step % 1000 >= 950 { pace } else { 1.0 });
            let early = run.train(3000, saves).regressions().len();
            early <= 2
                && run.train(7000, saves).regressions().len() == early
                && run.keep(200, slower(pace)).regressions().len() == early + 1
        });
    }
}
