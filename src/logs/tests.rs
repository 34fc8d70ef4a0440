//! Logs through the ledger. All describe one job: 8 devices, 131,072 tokens and 2 seconds in a normal step.

use std::fs;
use std::path::Path;

use super::reader::Reader;
use super::{JobOptions, replay};
use crate::ledger::{Event, Input, Ledger, RankView, Settings};
use crate::protocol::Message;

const TOKENS_PER_STEP: f64 = 131_072.0;

fn job() -> JobOptions {
    JobOptions { global_batch_size: Some(32), ..job_without_batch() }
}

fn job_without_batch() -> JobOptions {
    JobOptions { seq_len: Some(4096), devices: Some(8), flops_per_token: Some(50e9), ..JobOptions::default() }
}

fn samples() -> impl Iterator<Item = Vec<u8>> {
    let folder = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/logs")).unwrap();
    let paths = folder.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|end| end == "log")).map(|path| fs::read(path).unwrap())
}

fn messages<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<(f64, Message)> {
    let mut reader = Reader::new(&job(), "r", "log".into()).unwrap();
    pieces.into_iter().for_each(|piece| reader.push(piece));
    reader.flush();
    reader.messages().map(Result::unwrap).collect()
}

struct Outcome {
    /// Each window's step, and its seconds per step to the millisecond.
    windows: Vec<(u64, f64)>,
    rank: RankView,
}

fn try_read(log: &[u8], job: &JobOptions) -> anyhow::Result<Outcome> {
    let settings = Settings { peak_tflops: Some(989.0), ..Settings::default() };
    let mut ledger = Ledger::default();
    ledger.handle(0.0, &Input::Settings(Box::new(settings.clone())))?;
    replay(log, "r", job, &settings, &mut |time, input| ledger.handle(time, &input))?;
    let windows = std::iter::from_fn(|| ledger.poll_event()).filter_map(|event| match event {
        Event::Window { window, .. } => Some((window.step, (window.figures.step_seconds? * 1e3).round() / 1e3)),
        _ => None,
    });
    Ok(Outcome { windows: windows.collect(), rank: ledger.run(0.0, "r").unwrap().ranks.remove(0) })
}

fn read(lines: &[String]) -> Outcome {
    try_read(lines.concat().as_bytes(), &job()).unwrap()
}

fn stamp(second: u32) -> String {
    format!("2026-03-02 09:{:02}:{:02}", second / 60, second % 60)
}

fn nemo(step: u64, seconds: f64) -> String {
    format!("iteration {step}/499 | global_batch_size: 32 | global_step: {step} | train_step_timing in s: {seconds}\n")
}

fn megatron(second: u32, step: u64, milliseconds: f64) -> String {
    format!(
        " [{}] iteration {step:8}/    5000 | consumed samples: {:12} | elapsed time per iteration (ms): \
         {milliseconds:.1} | global batch size:    32 | lm loss: 8.0 |\n",
        stamp(second),
        step * 32
    )
}

fn titan(second: u32, step: u64, rate: &str) -> String {
    format!("{},000 - root - INFO - step: {step:2}  loss:  8.5  memory: 51GiB  tps: {rate}  mfu: 9%\n", stamp(second))
}

fn bar(count: u32, total: u32, seconds: u32) -> String {
    format!(
        "\r{:3}%|██  | {count}/{total} [{:02}:{:02}<00:10,  2.00s/it]",
        100 * count / total,
        seconds / 60,
        seconds % 60
    )
}

fn loss(more: &str) -> String {
    format!("{{'loss': 8.5, 'epoch': 0.25{more}}}\n")
}

/// A loss line as tqdm writes it, between two drawings of its bar.
fn logged(count: u32, seconds: u32, more: &str) -> String {
    [bar(count, 1000, seconds), loss(more), bar(count, 1000, seconds)].concat()
}

#[test]
fn a_log_says_the_same_wherever_it_is_cut() {
    for log in samples() {
        let whole = messages([&log[..]]);
        assert!(whole.len() > 4);
        for size in [1, 2, 3, 7, 64, 1000] {
            assert_eq!(messages(log.chunks(size)), whole);
        }
    }
}

#[test]
fn a_log_that_ends_in_a_number_shows_no_value_that_the_whole_log_does_not() {
    for log in samples() {
        let whole = try_read(&log, &job()).unwrap().windows;
        let is_in_number = |&end: &usize| log[end].is_ascii_digit() || log[end] == b'.';
        for end in (log.len().saturating_sub(300)..log.len()).filter(is_in_number) {
            let windows = try_read(&log[..end], &job()).map_or(Vec::new(), |outcome| outcome.windows);
            assert!(whole.starts_with(&windows), "{windows:?} from {}", String::from_utf8_lossy(&log[..end]));
        }
    }
}

#[test]
fn damaged_logs_never_panic_or_contradict_the_protocol() {
    let mut random = fastrand::Rng::with_seed(1);
    let debris: [&[u8]; 8] = [b"0", b"99999999999", b"e300", b"\n", b"\x1b[", b"-", b"\xff", b"."];
    for log in samples() {
        for _ in 0..15 {
            let mut log = log.repeat(2);
            for _ in 0..log.len() / 100 {
                let at = random.usize(..log.len());
                log.splice(at..at + random.usize(..2), random.choice(debris).unwrap().iter().copied());
            }
            if let Err(error) = try_read(&log, &job()) {
                let causes = ["known format", "cannot be read as it is", "too few"];
                assert!(causes.iter().any(|cause| error.to_string().contains(cause)), "{error}");
            }
        }
    }
}

#[test]
fn an_endless_line_costs_only_itself() {
    let outcome = read(&[nemo(40, 2.0), "]".repeat(1 << 20), "\n".into(), nemo(41, 2.5)]);
    assert_eq!(outcome.windows, [(40, 2.0), (41, 2.5)]);
}

#[test]
fn step_zero_is_warm_up_and_its_tokens_count() {
    let outcome = read(&[nemo(0, 30.0), nemo(1, 2.0)]);
    assert_eq!(outcome.windows, [(1, 2.0)]);
    assert_eq!((outcome.rank.seconds.warmup, outcome.rank.tokens), (30.0, 2.0 * TOKENS_PER_STEP));
}

#[test]
fn a_step_that_goes_back_begins_an_attempt_with_its_own_warm_up() {
    let outcome = read(&[nemo(40, 2.0), nemo(41, 2.0), nemo(42, 2.0), nemo(41, 30.0), nemo(42, 2.5), nemo(43, 2.0)]);
    assert_eq!(outcome.windows, [(40, 2.0), (41, 2.0), (42, 2.0), (42, 2.5), (43, 2.0)]);
    assert_eq!((outcome.rank.redone_steps, outcome.rank.seconds.warmup), (2, 30.0));
}

#[test]
fn an_announced_resume_warms_up_although_its_steps_go_on() {
    let restored = "Restored all states from the checkpoint at /ckpt\n".to_owned();
    assert_eq!(read(&[restored.clone(), nemo(40, 30.0), nemo(41, 2.0)]).windows, [(41, 2.0)]);
    assert_eq!(read(&[nemo(40, 2.0), restored, nemo(41, 30.0), nemo(42, 2.0)]).windows, [(40, 2.0), (42, 2.0)]);
}

#[test]
fn no_line_stands_for_a_long_piece_that_is_missing() {
    assert_eq!(read(&[nemo(40, 2.0), nemo(41, 2.0), nemo(400, 2.5), nemo(401, 2.0)]).rank.steps, 4);
}

#[test]
fn a_piece_that_is_missing_is_no_restart() {
    let lines =
        [titan(40, 20, "8,192"), titan(60, 30, "8,192"), titan(2000, 1000, "8,192"), titan(2020, 1010, "8,192")];
    assert_eq!(read(&lines).rank.seconds.restart, 0.0);
}

#[test]
fn the_first_line_covers_a_logging_interval_like_the_others() {
    let outcome = read(&[megatron(40, 20, 2000.0), megatron(60, 30, 2000.0)]);
    assert_eq!(outcome.rank.tokens, 20.0 * TOKENS_PER_STEP);
    assert_eq!(read(&[megatron(40, 20, 2000.0)]).windows, [(20, 2.0)]);
    assert_eq!(read(&[megatron(40, 10, 4000.0), megatron(60, 20, 2000.0)]).windows, [(20, 2.0)]);
    assert_eq!(read(&[titan(40, 10, "8,192"), titan(60, 20, "8,192")]).windows, [(10, 2.0), (20, 2.0)]);
}

#[test]
fn megatron_shows_a_resume_by_a_line_out_of_turn() {
    let resumed = [megatron(222, 81, 22000.0), megatron(240, 90, 4000.0), megatron(260, 100, 2000.0)];
    let alone = read(&resumed);
    assert_eq!((alone.windows, alone.rank.seconds.warmup), (vec![(100, 2.0)], 40.0));

    let appended = read(&[&[megatron(20, 70, 2000.0), megatron(40, 80, 2000.0)], &resumed[..]].concat());
    assert_eq!(appended.windows, [(70, 2.0), (80, 2.0), (100, 2.0)]);
    assert_eq!((appended.rank.seconds.restart, appended.rank.seconds.warmup), (160.0, 40.0));
}

#[test]
fn time_outside_megatrons_timer_is_a_pause() {
    let outcome = read(&[megatron(20, 20, 2000.0), megatron(41, 30, 2000.0), megatron(121, 40, 2000.0)]);
    assert_eq!(outcome.windows, [(20, 2.0), (30, 2.0), (40, 2.0)]);
    assert_eq!(outcome.rank.seconds.pauses["untimed"], 60.0);
}

#[test]
fn megatrons_samples_count_while_its_batch_ramps_up() {
    let before = megatron(20, 20, 2000.0).replace("640", "720").replace("   32 |", "   16 |");
    assert_eq!(read(&[before, megatron(40, 30, 2000.0)]).rank.tokens, (160.0 + 240.0) * 4096.0);
}

#[test]
fn a_wrapped_megatron_line_is_joined() {
    let line = megatron(40, 30, 2500.0);
    for at in line.find("5000").unwrap()..line.len() {
        let wrapped = format!("{}\n{}", &line[..at], &line[at..]);
        assert_eq!(read(&[megatron(15, 20, 2000.0), wrapped]).windows, [(20, 2.0), (30, 2.5)], "at {at}");
    }
}

#[test]
fn ranks_that_lag_are_no_restart() {
    let steps = [(22, 1), (40, 10), (22, 1), (60, 20), (80, 30), (40, 10), (60, 20), (100, 40)];
    let outcome = read(&steps.map(|(second, step)| titan(second, step, "8,192")));
    assert_eq!(outcome.windows, [(10, 2.0), (20, 2.0), (30, 2.0), (40, 2.0)]);
}

#[test]
fn an_earlier_step_at_a_later_time_is_a_restart() {
    let lines = [titan(40, 20, "8,192"), titan(60, 30, "8,192"), titan(300, 20, "4,096"), titan(320, 30, "8,192")];
    let outcome = read(&lines);
    assert_eq!(outcome.windows, [(20, 2.0), (30, 2.0), (30, 2.0)]);
    assert_eq!((outcome.rank.seconds.restart, outcome.rank.redone_steps), (200.0, 20));
}

#[test]
fn timestamps_time_a_log_of_rates_and_leave_out_validation() {
    let validated = format!("{},000 - validate step: 20  loss:  7.6  memory: 20GiB  tps: 26,214\n", stamp(90));
    let log = [titan(40, 10, "8,192"), titan(60, 20, "8,192"), validated.repeat(2), titan(110, 30, "8,192")].concat();
    let outcome = try_read(log.as_bytes(), &job_without_batch()).unwrap();
    assert_eq!(outcome.windows, [(10, 2.0), (20, 2.0), (30, 2.0)]);
    assert_eq!((outcome.rank.seconds.pauses["eval"], outcome.rank.tokens), (30.0, 29.0 * TOKENS_PER_STEP));
}

#[test]
fn rates_that_nothing_can_time_ask_for_the_batch() {
    let untimed = "step: 20  loss: 8.5  memory: 51GiB  tps: 8,192 \nstep: 30  loss: 8.5  memory: 51GiB  tps: 8,192 \n";
    for log in [untimed, &titan(40, 20, "8,192")] {
        let error = try_read(log.as_bytes(), &job_without_batch()).err().unwrap();
        assert!(error.to_string().ends_with("give --global-batch-size"), "{error}");
    }
}

#[test]
fn steps_within_one_second_share_a_window() {
    let line = |step: u32| format!("{} | step {step} | epoch 0 | tps 65536.00(8192.00/gpu) | n 1\n", stamp(step / 4));
    let outcome = try_read((40..=48).map(line).collect::<String>().as_bytes(), &job_without_batch()).unwrap();
    assert_eq!(outcome.windows, [(40, 0.25), (44, 0.25), (48, 0.25)]);
}

#[test]
fn nxd_takes_its_step_from_the_bar_once_the_field_is_rounded() {
    let line =
        |n| format!("\rEpoch 2:  9%|█ | {n}/500 [06:42<26:28,  0.25it/s, global_step=1.23e+3, throughput=16.00]");
    assert_eq!(read(&[line(231), line(232)]).windows, [(1230, 2.0), (1231, 2.0)]);
}

#[test]
fn trainers_other_bars_and_an_evaluation_at_the_start_are_left_out() {
    let outcome = read(&[
        "\rMap: 100%|██| 1000/1000 [05:00<00:00, 9 examples/s]\nLoading: 100%|██| 4/4 [09:00<00:00,  9.00s/it]\n"
            .into(),
        [bar(0, 1000, 0), bar(0, 60, 0), bar(60, 60, 30)].concat(),
        "{'eval_loss': 8.1, 'eval_runtime': 30.0, 'epoch': 0}\n".into(),
        [bar(1, 1000, 40), logged(10, 58, ""), bar(0, 1000, 0), bar(1000, 1000, 7)].concat(),
        "{'eval_wiki_loss': 8.1, 'eval_wiki_runtime': 7.0, 'epoch': 0}\n".into(),
        logged(20, 85, "").replace("  2%", "[rank0]:  2%"),
    ]);
    assert_eq!(outcome.windows, [(10, 2.0), (20, 2.0)]);
    assert_eq!((outcome.rank.seconds.warmup, outcome.rank.seconds.pauses["eval"]), (40.0, 7.0));
}

#[test]
fn trainers_fast_steps_wait_until_its_clock_can_time_them() {
    let log = |more: fn(u32) -> String| {
        let lines = (1..=7).map(|n| logged(10 * n, 5 * n, &more(n)));
        read(&[bar(0, 1000, 0), bar(1, 1000, 0)].into_iter().chain(lines).collect::<Vec<_>>())
    };
    assert_eq!(log(|_| String::new()).windows, [(40, 0.5), (70, 0.5)]);
    let timed = log(|n| format!(", 'num_input_tokens_seen': {}, 'train_runtime': '{}'", 999 * n, 5.01 * f64::from(n)));
    assert_eq!(timed.windows, [20, 30, 40, 50, 60, 70].map(|step| (step, 0.501)));
    assert_eq!(timed.rank.tokens.round(), 7.0 * 999.0);
}

#[test]
fn a_bar_whose_time_is_no_time_is_left_out() {
    let damaged = logged(20, 40, "").replace("[00:", &format!("[{}", "9:".repeat(200)));
    let outcome = read(&[bar(0, 1000, 0), bar(1, 1000, 2), logged(10, 20, ""), damaged, logged(30, 60, "")]);
    assert_eq!(outcome.windows, [(10, 2.0), (30, 2.0)]);
}

#[test]
fn trainers_resume_is_a_new_bar() {
    let first = [bar(0, 1000, 0), bar(1, 1000, 2), logged(10, 20, "")].concat();
    let second = [bar(0, 1000, 0), bar(501, 1000, 90), logged(510, 108, ""), logged(520, 133, "")].concat();
    let outcome = read(&[first, second]);
    assert_eq!(outcome.windows, [(10, 2.0), (510, 2.0), (520, 2.5)]);
    assert_eq!((outcome.rank.steps, outcome.rank.seconds.warmup), (30, 92.0));
}

#[test]
fn trainers_buffered_lines_are_not_taken_for_the_present() {
    let late = loss(", 'num_input_tokens_seen': 10, 'train_runtime': '1'") + "{'eval_runtime': 5.0}\n";
    let outcome = read(&[
        [bar(0, 1000, 0), bar(1, 1000, 2), bar(100, 1000, 200), late.repeat(3), bar(100, 1000, 200)].concat(),
        [bar(0, 60, 0), bar(60, 60, 30), bar(1000, 1000, 2030), bar(0, 61, 0), late.repeat(3)].concat(),
    ]);
    assert_eq!(outcome.windows, [(100, 2.0), (1000, 2.0)]);
    assert_eq!(outcome.rank.tokens, 1000.0 * TOKENS_PER_STEP);
}
