//! The kinds of work that the planner counts.

macro_rules! counts {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// The kinds of work that algorithms do: how much a run does of each, or what one of each
        /// costs.
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub struct Counts {
            $($(#[$doc])* pub $name: f64,)*
        }

        impl Counts {
            /// Each number with its name.
            pub fn named(&mut self) -> [(&'static str, &mut f64); size_of::<Counts>() / size_of::<f64>()] {
                [$((stringify!($name), &mut self.$name)),*]
            }

            /// Combines the numbers of the same name.
            pub fn zip(self, other: Counts, combine: impl Fn(f64, f64) -> f64) -> Counts {
                Counts { $($name: combine(self.$name, other.$name)),* }
            }

            fn total(self) -> f64 {
                0.0 $(+ self.$name)*
            }
        }
    };
}

counts! {
    /// Multiplications of vectors of f32, with those that a tile wastes or waits for.
    multiplies,
    /// Multiplications of vectors of i16.
    short_multiplies,
    /// Multiplications of vectors of floats that are scaled to i16.
    scaled_multiplies,
    /// Multiplications of vectors of bytes.
    byte_multiplies,
    /// Steps in which a tile of the product multiplies nothing, for each vector of its sums.
    idle_steps,
    /// Bytes of weights that come from memory.
    cold_bytes,
    /// Bytes of weights that come from the last cache.
    cached_bytes,
    /// Bytes of weights that are copied before they are multiplied.
    copied_weight_bytes,
    /// Rows of a product that end in part of a vector, on a CPU without masks.
    ragged_rows,
    /// Stretches of the depth that a row of the product begins, for each panel.
    segments,
    /// Calls of the product on a block of tiles.
    calls,
    /// Blocks of rows that are set up as tasks.
    tasks,
    /// Runs of tiles that are located and finished.
    tile_runs,
    /// Loops over a line of the filter, for each vector of pixels.
    filter_lines,
    /// Multiplications at the top and bottom of a filter, where a tile of several lines is not
    /// full.
    edge_multiplies,
    /// Vectors that a sliding tile loads.
    sliding_loads,
    /// Addresses of taps that are listed.
    sliding_addresses,
    /// Lines of pixels that are copied one at a time.
    lines_copied,
    /// Lines of pixels that are finished one at a time.
    lines_finished,
    /// Vectors that are copied or converted in the order that they lie in.
    vectors_copied,
    /// Vectors of floats that are scaled to i16.
    vectors_scaled,
    /// Packets of floats whose scale is found.
    packets,
    /// Vectors of pixels that are copied into panels.
    panel_vectors,
    /// Inputs that are transposed into rows of channels.
    inputs_transposed,
    /// Outputs that are transposed into planes.
    outputs_transposed,
    /// Elements that are moved one by one.
    elements_moved,
    /// Vectors that a Winograd transform loads and stores.
    winograd_vectors,
    /// Vectors through a Winograd transform, times the points of their tile along each axis.
    winograd_steps,
    /// Pixels that are looked up for a Winograd transform.
    winograd_inputs,
    /// Transformed vectors that have left the second-level cache when they are needed again.
    far_vectors,
    /// Complex vectors through an FFT, times its levels of butterflies and passes.
    fft_steps,
    /// The `fft_steps` whose vectors have left the first-level cache.
    far_fft_steps,
    /// Calls of one pass of an FFT.
    fft_calls,
    /// Complex products of vectors, lane by lane.
    lane_products,
    /// Vectors that are transposed between tiles and lanes.
    lane_vectors,
}

impl Counts {
    /// The time that this work takes one core at these prices.
    pub fn cycles(self, prices: Counts) -> f64 {
        let cycles = self.zip(prices, |count, price| count * price);
        let products = cycles.multiplies
            + cycles.short_multiplies
            + cycles.scaled_multiplies
            + cycles.byte_multiplies;
        let multiplying = products + cycles.idle_steps;
        let reading = cycles.cold_bytes + cycles.cached_bytes;
        // Weights are fetched while others are multiplied. The two overlap, but not perfectly.
        cycles.total() - multiplying - reading
            + (multiplying * multiplying + reading * reading).sqrt()
    }

    /// Multiplies every number by a factor.
    pub fn times(self, factor: f64) -> Counts {
        self.zip(self, |count, _| count * factor)
    }
}

impl std::ops::Add for Counts {
    type Output = Counts;

    fn add(self, other: Counts) -> Counts {
        self.zip(other, |a, b| a + b)
    }
}
