//! Notices logs whose steps are not those of one job in the order of time.

/// Steps in a row that are each the lowest so far. Restarts and ranks that lag only repeat steps.
const MOST_NEW_LOWS: u32 = 1;
const MOST_SWITCHES: u32 = 3;
/// After this many steps of one job, earlier switches are forgotten.
const CALM_STEPS: u32 = 100;

pub const NEWEST_FIRST: &str = "its steps run backwards, as in a log that was exported newest first: export it oldest \
    first, or pipe it through `tac` and give - as its path";
pub const MIXED: &str = "its steps go to and fro between two counts, so it mixes the lines of two jobs: give each job a \
    log of its own, or pick one job's lines with `grep`";

#[derive(Default)]
pub struct Order {
    latest: Option<u64>,
    lowest: u64,
    highest: u64,
    new_lows: u32,
    /// Where the count stood that the latest step does not continue.
    other: Option<u64>,
    switches: u32,
    calm: u32,
    /// Ends if the steps go on to a new height after all.
    pub is_reversed: bool,
    pub is_mixed: bool,
}

impl Order {
    /// Takes every logged step.
    pub fn watch_direction(&mut self, step: u64) {
        if self.latest.is_none() || self.is_reversed && step > self.highest {
            (self.latest, self.lowest, self.new_lows, self.is_reversed) = (Some(step), step, 0, false);
        } else if step != self.lowest {
            self.new_lows = if step < self.lowest { self.new_lows + 1 } else { 0 };
        }
        (self.lowest, self.highest) = (self.lowest.min(step), self.highest.max(step));
        self.is_reversed |= self.new_lows > MOST_NEW_LOWS;
    }

    /// Takes the steps that are no copy from another rank.
    pub fn watch_count(&mut self, step: u64) {
        let Some(latest) = self.latest.replace(step).filter(|&latest| latest != step) else { return };
        let past = |count: u64| step.checked_sub(count).filter(|&gap| gap > 0);
        let past_other = self.other.and_then(past);
        if past_other.is_some_and(|near| past(latest).is_none_or(|far| far / 3 > near)) {
            (self.other, self.switches, self.calm) = (Some(latest), self.switches + 1, 0);
        } else if step < latest {
            self.other = Some(latest);
        } else {
            self.calm = self.calm.saturating_add(1);
            // A job that was set back has caught up.
            if self.calm > CALM_STEPS || self.other.is_some_and(|other| (latest..=step).contains(&other)) {
                (self.other, self.switches, self.calm) = (None, 0, 0);
            }
        }
        self.is_mixed |= self.switches > MOST_SWITCHES;
    }
}
