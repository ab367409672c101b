//! The microkernel of the matrix product: broadcast words of some rows, against packed panels.
//!
//! ```text
//!                             panel 0     panel 1
//!                           +---------+ +---------+
//!                segment 0  |         | |         |
//!                  skipped  | . . . . | | . . . . |
//!                segment 1  |         | |         |
//!                           +---------+ +---------+
//!  row 0 -> [seg 0] [seg 1] |  tile:  | |         |
//!  row 1 -> [seg 0] [seg 1] | MR x NR | |         |
//!  row 2 ->  zeros  [seg 1] |  sums   | |         |
//!                           +---------+ +---------+
//! ```
//!
//! Each row has an address of its own, and a *segment* is a stretch of the depth at the same
//! distance from every row's address. So one body serves a plain matrix, an image that is read in
//! place, a copied window and the tiles of a transform. The layout of the panels follows Goto and
//! van de Geijn's.

mod infinities;
mod library;
mod pass;
mod rows;
mod shapes;
mod table;
mod tile;
mod weights;

pub use infinities::InfinitySeed;
pub use library::{MATRIXMULTIPLY_PANELS, matrixmultiply};
pub use pass::{Pass, Start};
pub use rows::{Row, RowTable, Segment, Strip};
pub use shapes::TileShapes;
pub use table::Kernels;
pub use weights::{NextPanels, PackedWeights, PanelView};
