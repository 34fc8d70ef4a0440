//! From a model config to FLOPs.
