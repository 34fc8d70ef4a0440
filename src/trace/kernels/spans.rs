//! Sets of moments, as intervals of seconds.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Span {
    pub start: f64,
    pub end: f64,
}

impl Span {
    pub fn seconds(self) -> f64 {
        self.end - self.start
    }

    pub fn holds(self, time: f64) -> bool {
        self.start <= time && time <= self.end
    }

    pub fn shared_seconds(self, other: Span) -> f64 {
        (self.end.min(other.end) - self.start.max(other.start)).max(0.0)
    }

    /// From the first start to the last end.
    pub fn around(spans: impl IntoIterator<Item = Span>) -> Option<Span> {
        spans.into_iter().reduce(|a, b| Span { start: a.start.min(b.start), end: a.end.max(b.end) })
    }
}

/// In order, and none touches another.
#[derive(Clone, Debug, Default)]
pub struct Spans(Vec<Span>);

impl FromIterator<Span> for Spans {
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Spans {
        let mut spans: Vec<_> = spans.into_iter().filter(|span| span.end > span.start).collect();
        spans.sort_unstable_by(|a, b| a.start.total_cmp(&b.start));
        Spans(spans).bridged(0.0)
    }
}

impl Spans {
    /// Joins neighbours that are at most `gap` apart.
    pub fn bridged(mut self, gap: f64) -> Spans {
        self.0.dedup_by(|next, kept| {
            let joins = next.start <= kept.end + gap;
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = Span> {
        self.0.iter().copied()
    }

    pub fn seconds(&self) -> f64 {
        total(self.iter().map(Span::seconds))
    }

    pub fn holds(&self, time: f64) -> bool {
        self.0.get(self.0.partition_point(|span| span.end <= time)).is_some_and(|span| span.start <= time)
    }

    /// The pieces that lie within `window`.
    pub fn within(&self, window: Span) -> impl Iterator<Item = Span> {
        let later = &self.0[self.0.partition_point(|span| span.end <= window.start)..];
        let cut = move |span: &Span| Span { start: span.start.max(window.start), end: span.end.min(window.end) };
        later.iter().take_while(move |span| span.start < window.end).map(cut)
    }

    pub fn seconds_within(&self, window: Span) -> f64 {
        total(self.within(window).map(Span::seconds))
    }

    pub fn shared(&self, other: &Spans) -> Spans {
        Spans(self.iter().flat_map(|span| other.within(span)).collect())
    }

    pub fn without(&self, other: &Spans) -> Spans {
        let mut rest = Vec::new();
        for span in self.iter() {
            let mut start = span.start;
            for hole in other.within(span).chain([Span { start: span.end, end: span.end }]) {
                if hole.start > start {
                    rest.push(Span { start, end: hole.start });
                }
                start = hole.end;
            }
        }
        Spans(rest)
    }
}

/// `sum` gives -0 for nothing, which JSON would show.
pub fn total(numbers: impl IntoIterator<Item = f64>) -> f64 {
    numbers.into_iter().fold(0.0, |sum, number| sum + number)
}
