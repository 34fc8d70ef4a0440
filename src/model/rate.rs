//! How often an operation runs for a given load: per token, per sequence, or per pair of tokens.

/// The tokens that went through a model.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    pub tokens: f64,
    /// Sum of the squared lengths of the documents.
    pub length_squares: f64,
    pub decoder_tokens: f64,
    pub decoder_length: f64,
}

/// Which tokens a block works on. Only encoder-decoders have a second side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    Input,
    Decoder,
}

/// Which keys a query may see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mask {
    Full,
    Causal,
    /// The last so many tokens, the query's own among them.
    Window(u64),
    /// Earlier tokens of the same chunk of this size.
    Chunks(u64),
    /// So many tokens to either side.
    Band(u64),
    /// At most `count` blocks of `size` tokens, the query's own among them.
    Blocks {
        size: u64,
        count: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rate {
    Tokens(Side),
    Sequences,
    /// So many times for each sequence, as for the patches of its images.
    PerSequence(u64),
    Pairs(Side, Mask),
    /// Each decoder token with each input token.
    CrossPairs,
    /// Tokens times the binary logarithm of the length, as in a convolution by FFT.
    TokensTimesLog,
    /// Tokens times the length, or times this number where that is less.
    TokensTimesLength(u64),
    /// Each token with the summaries of complete groups of `size` tokens up to it, `most` of them at most. Without
    /// `most` there is no mask, and a token meets every group.
    Summaries {
        size: u64,
        most: Option<u64>,
    },
}

impl Load {
    /// Tokens, and the sum of squared lengths.
    fn side(&self, side: Side) -> (f64, f64) {
        match side {
            Side::Input => (self.tokens, self.length_squares),
            Side::Decoder => (self.decoder_tokens, self.decoder_tokens * self.decoder_length),
        }
    }
}

impl Rate {
    /// Exact for one sequence whose squared length is below 2^53.
    pub fn times(self, load: &Load) -> f64 {
        let (tokens, squares) = load.side(match self {
            Self::Tokens(side) | Self::Pairs(side, _) => side,
            _ => Side::Input,
        });
        if tokens <= 0.0 {
            return 0.0;
        }
        let length = (squares / tokens).max(1.0);
        match self {
            Self::Tokens(_) => tokens,
            Self::Sequences => tokens / length,
            Self::PerSequence(times) => tokens / length * times as f64,
            Self::Pairs(_, Mask::Full) => squares,
            Self::Pairs(_, Mask::Causal) => (squares + tokens) / 2.0,
            Self::Pairs(_, mask) => tokens / length * mask.pairs(length),
            Self::CrossPairs => load.decoder_tokens * length,
            Self::TokensTimesLog => tokens * length.log2(),
            Self::TokensTimesLength(most) => tokens * length.min(most as f64),
            Self::Summaries { size, most: None } => tokens * (length / size as f64).ceil(),
            Self::Summaries { size, most: Some(most) } => tokens / length * summaries(length, size as f64, most as f64),
        }
    }

    /// The rate under the convention that counts the whole square.
    pub fn unmasked(self) -> Self {
        match self {
            Self::Pairs(side, _) => Self::Pairs(side, Mask::Full),
            Self::Summaries { size, .. } => Self::Summaries { size, most: None },
            other => other,
        }
    }
}

/// The sum of `min(floor(t / size), most)` over the tokens `t` of a sequence, counted from one.
fn summaries(length: f64, size: f64, most: f64) -> f64 {
    let uncapped = length.min(most * size);
    let groups = (uncapped / size).floor();
    size * groups * (groups - 1.0) / 2.0 + groups * (uncapped - groups * size + 1.0) + most * (length - uncapped)
}

impl Mask {
    /// Visible pairs in one sequence, the diagonal included.
    fn pairs(self, length: f64) -> f64 {
        let triangle = |side: f64| side * (side + 1.0) / 2.0;
        match self {
            Self::Full => length * length,
            Self::Causal => triangle(length),
            Self::Window(window) => triangle(length) - triangle((length - window as f64).max(0.0)),
            Self::Chunks(size) => {
                let size = size as f64;
                (length / size).floor() * triangle(size) + triangle(length % size)
            }
            Self::Band(reach) => 2.0 * Self::Window(reach + 1).pairs(length) - length,
            Self::Blocks { size, count } => {
                let beyond = (length - (size * count) as f64).max(0.0);
                triangle(length - beyond) + beyond * (size * (count - 1)) as f64 + Self::Chunks(size).pairs(beyond)
            }
        }
    }
}
