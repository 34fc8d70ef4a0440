use super::*;

/// A window in which a device of 100 FLOP/s does 40 FLOPs.
fn window(step: u64, seconds: f64) -> WindowSums {
    let (step_seconds, mfu) = (Fraction { top: seconds, bottom: 1.0 }, Fraction { top: 40.0, bottom: 100.0 * seconds });
    WindowSums { step, step_seconds, mfu, ..WindowSums::default() }
}

fn timeline(windows: impl IntoIterator<Item = WindowSums>) -> Timeline {
    let mut timeline = Timeline::default();
    windows.into_iter().for_each(|window| timeline.push(&window));
    timeline
}

#[test]
fn a_week_fits_and_keeps_all_its_time_and_its_one_slow_window() {
    const WEEK: u64 = 7 * 24 * 3600;
    let timeline = timeline((1..=WEEK).map(|step| window(step, if step == 1000 { 4.0 } else { 1.0 })));
    let (whole, recent) = (timeline.whole().points, timeline.recent());
    assert!((WHOLE / 2..=WHOLE).contains(&whole.len()));
    assert_eq!(whole.iter().map(|point| point.seconds).sum::<f64>(), WEEK as f64 + 3.0);
    assert_eq!((whole[0].range, whole[1].range), (Some([0.1, 0.4]), Some([0.4, 0.4])));
    assert_eq!(recent.start, WEEK as f64 + 3.0 - 150.0);
    assert!(recent.points.iter().map(|point| point.step).eq(WEEK - 149..=WEEK));
}

#[test]
fn merged_windows_give_work_over_capacity_and_not_a_mean_of_rates() {
    let whole = timeline((1..=600).map(|step| window(step, if step % 2 == 0 { 4.0 } else { 1.0 }))).whole().points;
    assert_eq!((whole[0].windows, whole[0].step, whole[0].mfu), (2, 2, Some(0.16)));
}

#[test]
fn merged_pauses_keep_a_name_only_if_they_share_it() {
    let paused = |step| {
        let pause = match step {
            1 | 3 | 4 | 5 => Some("eval"),
            6 | 8 => Some("checkpoint"),
            _ => None,
        };
        WindowSums {
            paused: pause.map_or(0.0, |_| 2.0),
            pauses: Vec::from_iter(pause.map(String::from)),
            ..window(step, 1.0)
        }
    };
    let whole = timeline((1..=600).map(paused)).whole().points;
    let pauses: Vec<_> = whole[..4].iter().map(|point| (point.paused, point.pause.as_deref())).collect();
    assert_eq!(pauses, [(2.0, Some("eval")), (4.0, Some("eval")), (4.0, None), (2.0, Some("checkpoint"))]);
}
