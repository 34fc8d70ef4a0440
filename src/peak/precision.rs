//! The number formats that have a peak.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::text::{self, Printable};

/// The format of a run's matrix products, which selects the peak.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum Precision {
    Fp32,
    Tf32,
    #[default]
    Bf16,
    Fp16,
    Fp8,
    Fp4,
}

impl Precision {
    pub const ALL: [Self; 6] = [Self::Fp32, Self::Tf32, Self::Bf16, Self::Fp16, Self::Fp8, Self::Fp4];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Fp32 => "fp32",
            Self::Tf32 => "tf32",
            Self::Bf16 => "bf16",
            Self::Fp16 => "fp16",
            Self::Fp8 => "fp8",
            Self::Fp4 => "fp4",
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("unknown precision \"{}\"; use fp32, tf32, bf16, fp16, fp8 or fp4", Printable(.0))]
pub struct UnknownPrecision(String);

impl FromStr for Precision {
    type Err = UnknownPrecision;

    /// Also takes the spellings of PyTorch, JAX, Lightning and Transformer Engine.
    fn from_str(given: &str) -> Result<Self, Self::Err> {
        let name = given.trim().to_ascii_lowercase();
        let name = name.trim_start_matches("torch.").trim_end_matches("-mixed").trim_end_matches("-true");
        match name {
            "fp32" | "float32" | "f32" | "float" | "32" => Ok(Self::Fp32),
            "tf32" | "tensorfloat32" => Ok(Self::Tf32),
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            "fp16" | "float16" | "f16" | "half" | "16" => Ok(Self::Fp16),
            "fp8" | "float8" | "mxfp8" | "e4m3" | "e5m2" | "float8_e4m3fn" | "float8_e4m3fnuz" | "float8_e5m2" => {
                Ok(Self::Fp8)
            }
            "fp4" | "float4" | "mxfp4" | "nvfp4" => Ok(Self::Fp4),
            _ => Err(UnknownPrecision(text::shortened(given, 64))),
        }
    }
}

impl TryFrom<String> for Precision {
    type Error = UnknownPrecision;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        name.parse()
    }
}
