//! Convolution: the builder, the plan, and an algorithm in each module behind [`Method`].

mod algorithm;
mod builder;
mod direct;
mod epilogue;
mod filters;
mod gemm;
mod groups;
mod layer;
mod plan;
mod planar;
mod planner;
mod problem;
mod run;
#[cfg(feature = "serde")]
mod serialize;
mod transform;
mod transposed;

pub use algorithm::Algorithm;
pub use builder::Conv;
pub use plan::Plan;
pub use run::Run;
pub(crate) use {
    epilogue::{Epilogue, OutputStage},
    filters::{Packings, Weights},
    gemm::Gemm,
    layer::Layer,
    problem::{Grid, Job, Method, Problem},
};
