//! Properties of seeded random jobs.

use fastrand::Rng;

use super::*;

const SEEDS: u64 = 200;

struct Attempt {
    hello: Value,
    /// With the end of warm-up at index 1, and a step in the last.
    reports: Vec<Value>,
}

fn attempt(random: &mut Rng) -> Attempt {
    let (first_step, warmup_steps) = (random.u64(0..50), random.u64(1..4));
    let reference = json!({"model": "qwen3-4b", "mode": "forward"});
    let hello = json!({
        "first_step": first_step, "warmup_steps": warmup_steps, "log_every": random.u64(1..12),
        "flops_per_token": null, "model": "llama-3.1-8b", "recompute": "full", "parts": {"reference": reference},
        "parallel": {"tp": random.u32(1..4)},
    });
    let (mut step, mut t) = (first_step, random.f64() * 1e4);
    let [mut tokens, mut slots, mut squares, mut wait, mut forward, mut eval, mut save] = [0.0; 7];
    let count = random.usize(3..60);
    let reports = (0..count).map(|i| {
        let steps = match i {
            0 => 0,
            1 => warmup_steps,
            _ => random.u64(u64::from(i + 1 == count)..5),
        };
        for _ in 0..steps * 3 {
            let length = f64::from(random.u32(1..4096));
            (tokens, slots, squares) = (tokens + length, slots + 4096.0, squares + length * length);
            (t, wait, forward) = (t + 0.2 + random.f64(), wait + random.f64() * 0.1, forward + 0.1);
        }
        if i > 0 {
            let seconds = random.f64() * 30.0;
            t += seconds;
            match random.u8(0..4) {
                0 => eval += seconds,
                1 => save += seconds,
                _ => {}
            }
        }
        step += steps;
        json!({
            "type": "step", "step": step, "t": t, "tokens": tokens, "slots": slots, "length_squares": squares,
            "data_wait": wait, "forward": forward, "paused": {"eval": eval, "save": save},
        })
    });
    Attempt { reports: reports.collect(), hello }
}

fn counters(rank: &RankView) -> Vec<f64> {
    let (wait, forward) = (
        rank.measured[crate::protocol::Measure::DataWait].unwrap_or(0.0),
        rank.measured[crate::protocol::Measure::Forward].unwrap_or(0.0),
    );
    let counts =
        [rank.model_flops, rank.peak_flops, rank.tokens, rank.steps as f64, rank.redone_steps as f64, wait, forward];
    counts.into_iter().chain(rank.seconds.iter().map(|(_, seconds)| seconds)).collect()
}

#[test]
fn dropping_reports_leaves_every_total_unchanged() {
    for seed in 0..SEEDS {
        let mut random = Rng::with_seed(seed);
        let Attempt { hello, reports } = attempt(&mut random);
        let [all, some] = [1.0, random.f64()].map(|kept| {
            let mut bench = Bench::default();
            let rank = bench.try_hello(hello.clone()).unwrap();
            for (i, report) in reports.iter().enumerate() {
                if i < 2 || i + 1 == reports.len() || random.f64() < kept {
                    bench.send(rank, report.clone()).unwrap();
                }
            }
            counters(&bench.rank(0))
        });
        assert!(all[0] > 0.0 && all.len() == some.len(), "seed {seed}");
        all.into_iter().zip(some).for_each(|(all, some)| assert_near(some, all));
    }
}

#[test]
fn through_restarts_counters_never_fall_and_phases_add_up_to_all_time() {
    for seed in 0..SEEDS {
        let mut random = Rng::with_seed(seed);
        let (mut bench, mut before, mut run_began) = (Bench::default(), Vec::new(), 0.0);
        for life in 0..random.usize(1..5) {
            let Attempt { hello, reports } = attempt(&mut random);
            let hello = merged(hello, json!({"attempt": life.to_string()}));
            let seen = bench.events.len();
            let mut rank = bench.try_hello(hello.clone()).unwrap();
            if bench.events[seen..].iter().any(|event| matches!(event, Event::Superseded { .. })) {
                assert_eq!(hello["first_step"], 0, "only a start from step 0 can be a new run; seed {seed}");
                (before, run_began) = (Vec::new(), bench.now);
            }
            let (began, mut t) = (bench.now, None);
            for report in reports {
                let time = report["t"].as_f64().unwrap();
                bench.now = began + time - *t.get_or_insert(time);
                if random.u8(0..10) == 0 {
                    bench.disconnect(rank);
                    rank = bench.try_hello(hello.clone()).unwrap();
                }
                bench.send(rank, report).unwrap();
                let now = counters(&bench.rank(0));
                assert!(now.iter().zip(&before).all(|(now, before)| now >= before), "seed {seed}");
                assert_near(bench.rank(0).seconds.sum(), bench.now - run_began);
                before = now;
            }
            if random.bool() {
                bench.bye(rank)
            } else {
                bench.disconnect(rank)
            }
            bench.wait(random.f64() * 200.0);
        }
        let breakdowns =
            bench.windows().into_iter().map(|window| window.figures.clone()).chain([bench.run().total.figures]);
        for breakdown in breakdowns.map(|figures| figures.breakdown.unwrap()) {
            assert_near(breakdown.shares().map(|(_, _, share)| share).sum::<f64>(), 1.0);
        }
    }
}
