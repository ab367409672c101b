//! From a graph to the steps that run, for one shape of the inputs. The passes come in this order:
//!
//! | file | does |
//! | --- | --- |
//! | `fuse.rs` | groups the nodes into steps |
//! | `fold.rs` | says what a layer's step can take in, and makes the engine's layer of that |
//! | `quantize.rs` | with a calibration: decides which tensors are bytes. `scales.rs` gives them their scales |
//! | `boundary.rs` | converts the caller's layouts and types |

pub mod boundary;
pub mod fold;
pub mod fuse;
pub mod program;
pub mod quantize;
mod scales;
