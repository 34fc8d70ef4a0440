//! What the detector does while a regression is open: it looks for its end, a further drop, and another cause.

use super::baseline::SPANS_KEPT;
use super::gauge::{Gauge, Rate};
use super::series::overall;
use super::spans::Span;
use super::{Cause, Detector, EVIDENCE, Regression, Rules, points};

/// A further drop with the same cause is a regression of its own from this share on.
/// An open regression's figure is told anew when it is off by as much.
const FURTHER_DROP: f64 = 0.15;
/// From this share on it is one even where the open regression has hardly begun.
const PLUNGE: f64 = 0.6;
/// Spans after which a regression whose slow spans come and go has shown how deep they get.
const SPANS_TO_KNOW: usize = 30;
/// A changed workload is reported for this many spans, which become the new baseline.
const SPANS_OF_A_NEW_WORKLOAD: usize = 14;

impl Detector {
    /// Takes a span of an episode.
    pub(super) fn follow(&mut self, span: Span, rules: Rules) {
        let rate = self.episode.as_ref().map_or(Rate::Mfu, |episode| episode.rate);
        let level = self.level(rate);
        let healthy = if rate == Rate::Mfu { &self.mfu.baseline } else { &self.with_padding.baseline };
        // There is no level any more if the expected MFU that it was held against has been changed.
        let (Some(episode), Some(level)) = (&mut self.episode, level) else { return self.recover() };
        let has_recovered = episode.follow(&span, level.overall, healthy);
        self.recent.drain(..self.recent.len().saturating_sub(SPANS_KEPT - 1));
        self.recent.push(span);
        if has_recovered {
            return self.recover();
        }
        let spans = episode.spans - episode.recovering;
        if let Some((regression, _)) = episode.untold.take_if(|(_, grace)| spans > *grace) {
            self.record.begin(regression);
        }
        if let Some(span) = self.recent.iter().nth_back(EVIDENCE) {
            self.usual.learn_workload(span);
        }
        let is_new_workload =
            self.record.open().is_some_and(|open| open.cause == Cause::WorkloadChange) && self.expected.is_none();
        let is_due = rules.accept_after.is_some_and(|after| episode.seconds >= after)
            || (is_new_workload && spans >= SPANS_OF_A_NEW_WORKLOAD);
        if is_due && episode.recovering == 0 && episode.untold.is_none() {
            self.adopt();
        } else if self.find_further_drop().is_none() && !is_new_workload {
            self.check_cause();
        }
    }

    pub(super) fn current(&self) -> Option<&Regression> {
        self.record.open().or(self.episode.as_ref()?.untold.as_ref().map(|(regression, _)| regression))
    }

    /// One regression must not hide the next. `Some` if a further drop has taken its place.
    fn find_further_drop(&mut self) -> Option<()> {
        let (episode, current) = (self.episode.as_ref()?, self.current()?);
        let start = self.recent.len().checked_sub(EVIDENCE)?;
        let latest = &self.recent[start..];
        let (rate, onset) = [episode.rate, Rate::Mfu].into_iter().find_map(|rate| {
            let (gauge, points) = (self.gauge(rate), points(latest, rate));
            // The floor takes longer to find, and lies under the regression's own level.
            gauge.sudden_drop(&points, self.level(rate)?.overall * (1.0 - episode.loss()))?;
            let floor = episode.floor(rate)?;
            let onset = gauge.sudden_drop(&points, floor)?;
            let diagnosis = self.compare(&latest[onset..], rate)?.diagnose();
            let is_other = diagnosis.cause != Cause::Unknown && diagnosis.blame() != (current.cause, current.rank);
            let drop = 1.0 - overall(&points[onset..])? / floor;
            let is_known = episode.is_steady() || episode.spans >= SPANS_TO_KNOW;
            let has_settled = episode.spans >= 2 * EVIDENCE - 1;
            (drop > PLUNGE || (has_settled && (is_other || (drop > FURTHER_DROP && is_known))))
                .then_some((rate, start + onset))
        })?;
        self.recent.drain(..onset);
        self.begin(rate, None)
    }

    /// After every few slow spans: replaces a cause that has twice failed to hold, and a figure that is far off.
    fn check_cause(&mut self) -> Option<()> {
        let episode = self.episode.as_mut().filter(|episode| episode.unchecked.0 >= EVIDENCE)?;
        let start = self.recent.len().saturating_sub(std::mem::take(&mut episode.unchecked).1);
        let (rate, is_steady, doubt) = (episode.rate, episode.is_steady(), episode.doubt.take());
        let (open, spans) = (self.record.open()?, &self.recent[start..]);
        let comparison = self.compare(spans, rate)?;
        if rate == Rate::WithPadding && comparison.has_less_padding() {
            self.with_padding = Gauge::default();
            self.recover();
            return None;
        }
        let diagnosis = comparison.diagnose();
        let has_moved = is_steady && open.rank.zip(diagnosis.rank).is_some_and(|(was, is)| was != is);
        let is_other = if diagnosis.cause == open.cause { has_moved } else { !comparison.still_shows(open.cause) };
        // A workload that changes with no further drop is not why the run is slow.
        if !is_other || diagnosis.cause == Cause::WorkloadChange {
            return self.check_figure();
        }
        match doubt.filter(|(blame, ..)| *blame == diagnosis.blame()) {
            Some((_, step, time)) => {
                self.recent.drain(..start);
                self.begin(rate, Some((diagnosis, step, time)))
            }
            None => {
                self.episode.as_mut()?.doubt = spans.first().map(|first| (diagnosis.blame(), first.step, first.time));
                None
            }
        }
    }

    fn check_figure(&mut self) -> Option<()> {
        let (episode, open) = (self.episode.as_ref()?, self.record.open()?);
        // Over a longer and longer time, so that noise does not have it told again and again.
        let is_known = episode.spans >= SPANS_TO_KNOW && self.recent.len() >= episode.spans.min(SPANS_KEPT);
        let mfu = overall(&episode.points(Rate::Mfu))?;
        if !is_known || (mfu / open.mfu - 1.0).abs() < FURTHER_DROP || mfu >= open.baseline {
            return None;
        }
        let diagnosis = self.compare(&self.recent, episode.rate)?.diagnose();
        (diagnosis.blame() == (open.cause, open.rank)).then_some(())?;
        self.record.restate(Regression::new(
            (open.step, open.time),
            open.baseline,
            self.expected.is_some(),
            mfu,
            diagnosis,
        ));
        Some(())
    }
}
