//! The two loops that all of batch norm comes down to, [`reduce`] and [`map`], over one box of elements.
//!
//! Each has a backward form, which also reads the gradient `dy`. There is a kernel for each [`Orientation`].

mod columns;
mod planes;
#[cfg(test)]
mod tests;
mod widen;

use crate::simd::{self, CACHE_LINE, Element, Kernel, Memory, Simd};
use half::{bf16, f16};
use opdock_sdk::DType;
use std::marker::PhantomData;
use widen::Widened;
pub use widen::{JOINED_ROWS, can_join_rows};

/// Indices of a tile's operands: `x`, `dy` and the result.
pub const INPUT: usize = 0;
pub const GRADIENT: usize = 1;
pub const OUTPUT: usize = 2;

/// How many distant runs a reduction works on at once. One stream alone does not get a core's full memory bandwidth.
const STREAMS: usize = 4;

/// Which direction has a stride of one element, and so runs along vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Orientation {
    /// The inner positions, as in a contiguous tensor.
    Planes,
    /// The channels, as in a channels-last or `[N, C]` tensor.
    Columns,
}

impl Orientation {
    pub const fn max_channels(self) -> usize {
        match self {
            Self::Planes => 64,
            Self::Columns => 1024,
        }
    }

    /// The most positions to sum in the precision of the statistics. See [`Sums`].
    pub const fn max_summed(self) -> usize {
        match self {
            Self::Planes => 16384,
            Self::Columns => 512,
        }
    }
}

/// Where a tile's elements lie in one tensor. Strides are in bytes.
#[derive(Clone, Copy, Default)]
pub struct Operand {
    /// NULL if absent.
    pub address: *mut u8,
    pub channel: isize,
    pub outer: isize,
    pub inner: isize,
}

impl Operand {
    #[inline(always)]
    pub fn at<T>(&self, channel: usize, outer: usize, inner: usize) -> *mut T {
        let offset = channel as isize * self.channel + outer as isize * self.outer + inner as isize * self.inner;
        self.address.wrapping_offset(offset).cast()
    }

    pub fn is_present(&self) -> bool {
        !self.address.is_null()
    }
}

/// `channels` channels at `outer * inner` positions; never empty.
#[derive(Clone, Copy)]
pub struct Tile {
    pub dtype: DType,
    pub orientation: Orientation,
    pub channels: usize,
    pub outer: usize,
    pub inner: usize,
    pub operands: [Operand; 3],
    /// Write the output straight to memory, where it is aligned.
    pub bypass_cache: bool,
    /// Unless 0, the tile is in cache already, and a map of planes fetches the one this many channels on instead.
    pub next_tile: usize,
}

impl Tile {
    /// Whether each channel's inner positions directly follow the previous channel's.
    #[inline(always)]
    fn has_adjacent_planes(&self) -> bool {
        let plane_bytes = (self.inner * self.dtype.size()) as isize;
        self.operands.iter().all(|operand| !operand.is_present() || operand.channel == plane_bytes)
    }
}

/// One channel's running sums. With `d = x - center`, they are `Σd` and `Σd²` forward, and `Σdy` and `Σdy·d` backward.
///
/// A variance from sums of squares is only as good as the centre is near the mean. So going forward, a tile sums about
/// a centre taken from its own data, and moves the result to `center` in f64. What an outlier can cost is then bounded
/// by the size of a tile rather than of the batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sums {
    pub center: f64,
    pub linear: f64,
    pub quadratic: f64,
}

impl Sums {
    pub fn about(center: f64) -> Self {
        Self { center, ..Self::default() }
    }

    /// Adds sums about the same centre.
    #[inline(always)]
    pub fn add(&mut self, other: Self) {
        self.linear += other.linear;
        self.quadratic += other.quadratic;
    }

    /// Adds forward sums of `count` elements about another centre.
    #[inline(always)]
    pub fn add_recentered(&mut self, other: Self, count: f64) {
        let distance = other.center - self.center;
        let linear = other.linear + count * distance;
        self.linear += linear;
        self.quadratic += other.quadratic + distance * (other.linear + linear);
    }
}

/// One channel's `(x - center) * scale + shift`, plus `dy * gradient_scale` backward.
#[derive(Clone, Copy, Default)]
pub struct Affine {
    pub center: f64,
    pub scale: f64,
    pub shift: f64,
    pub gradient_scale: f64,
}

impl Affine {
    #[inline(always)]
    fn fields(&self) -> [f64; 4] {
        [self.center, self.scale, self.shift, self.gradient_scale]
    }
}

/// Adds the tile to `sums`, which has an entry for each of its channels.
///
/// # Safety
/// The input and any gradient are readable, and lie as the orientation says.
pub unsafe fn reduce(tile: &Tile, sums: &mut [Sums]) {
    let Some(widened) = Widened::of(tile) else { return run(tile, Pass::Reduce(sums)) };
    let mut columns = widened.spread(sums, |sums| Sums::about(sums.center));
    run(&widened.tile, Pass::Reduce(&mut columns));
    widened.channels().zip(columns).for_each(|(channel, column)| sums[channel].add(column));
    if let Some(rest) = &widened.rest {
        run(rest, Pass::Reduce(sums));
    }
}

/// Writes the tile's output from `affines`, which has an entry for each of its channels.
///
/// # Safety
/// As for [`reduce`], and the output is writable. It is apart from each of the others, or is the same.
pub unsafe fn map(tile: &Tile, affines: &[Affine]) {
    let Some(widened) = Widened::of(tile) else { return run(tile, Pass::Map(affines)) };
    run(&widened.tile, Pass::Map(&widened.spread(affines, |affine| *affine)));
    if let Some(rest) = &widened.rest {
        run(rest, Pass::Map(affines));
    }
}

enum Pass<'a> {
    Reduce(&'a mut [Sums]),
    Map(&'a [Affine]),
}

/// The tile keeps the promises of [`reduce`] or [`map`].
fn run(tile: &Tile, pass: Pass) {
    fn typed<T: Element>(tile: &Tile, pass: Pass) {
        match tile.operands[GRADIENT].is_present() {
            false => simd::run(Work::<T, false> { tile, pass, element: PhantomData }),
            true => simd::run(Work::<T, true> { tile, pass, element: PhantomData }),
        }
    }
    match tile.dtype {
        DType::F16 => typed::<f16>(tile, pass),
        DType::BF16 => typed::<bf16>(tile, pass),
        DType::F32 => typed::<f32>(tile, pass),
        _ => typed::<f64>(tile, pass),
    }
}

struct Work<'a, T, const BACKWARD: bool> {
    tile: &'a Tile,
    pass: Pass<'a>,
    element: PhantomData<T>,
}

impl<T: Element, const BACKWARD: bool> Kernel for Work<'_, T, BACKWARD> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        let tile = self.tile;
        assert!(tile.channels <= tile.orientation.max_channels());
        // SAFETY: the promise made to `reduce` or `map`.
        unsafe {
            match (tile.orientation, self.pass) {
                (Orientation::Planes, Pass::Reduce(sums)) => planes::reduce::<T, T::Vector<S>, BACKWARD>(tile, sums),
                (Orientation::Planes, Pass::Map(affines)) => planes::map::<T, T::Vector<S>, BACKWARD>(tile, affines),
                (Orientation::Columns, Pass::Reduce(sums)) => columns::reduce::<T, T::Vector<S>, BACKWARD>(tile, sums),
                (Orientation::Columns, Pass::Map(affines)) => columns::map::<T, T::Vector<S>, BACKWARD>(tile, affines),
            }
        }
        if tile.bypass_cache {
            simd::finish_streaming();
        }
    }
}

/// How far from a load a map prefetches, when it goes through runs of `run_bytes` that start `stride` apart.
///
/// A map follows one stream, unlike a reduction: on AMD a load waits for any earlier store past the cache to the same
/// offset in a page, and rows of a tensor are usually whole pages apart.
#[inline(always)]
fn lookahead(run_bytes: usize, stride: isize) -> isize {
    const AHEAD: usize = 2048;
    if run_bytes > 8 * AHEAD { AHEAD as isize } else { stride.wrapping_mul(AHEAD.div_ceil(run_bytes) as isize) }
}

/// The same run of adjacent elements in each operand.
#[derive(Clone, Copy)]
struct Run<T, const BACKWARD: bool> {
    input: *const T,
    gradient: *const T,
    output: *mut T,
}

/// `x`, and `dy` going backward.
#[derive(Clone, Copy)]
struct Loaded<V> {
    input: V,
    gradient: Option<V>,
}

impl<T: Element, const BACKWARD: bool> Run<T, BACKWARD> {
    #[inline(always)]
    fn at(tile: &Tile, channel: usize, outer: usize, inner: usize) -> Self {
        let [input, gradient, output] = &tile.operands;
        Self {
            input: input.at(channel, outer, inner),
            gradient: gradient.at(channel, outer, inner),
            output: output.at(channel, outer, inner),
        }
    }

    /// # Safety
    /// The run has two vectors from `start` on.
    #[inline(always)]
    unsafe fn load_pair<V: Memory<T>>(self, start: usize) -> [Loaded<V>; 2] {
        // SAFETY: the caller's promise.
        unsafe {
            let input = V::load_pair(self.input.add(start));
            if !BACKWARD {
                return [Loaded { input: input[0], gradient: None }, Loaded { input: input[1], gradient: None }];
            }
            let [first, second] = V::load_pair(self.gradient.add(start));
            [Loaded { input: input[0], gradient: Some(first) }, Loaded { input: input[1], gradient: Some(second) }]
        }
    }

    /// One vector of up to `count` elements.
    ///
    /// # Safety
    /// The run has `count` elements from `start` on.
    #[inline(always)]
    unsafe fn load<V: Memory<T>>(self, start: usize, count: usize) -> Loaded<V> {
        // SAFETY: the caller's promise.
        unsafe {
            let gradient = if BACKWARD { Some(load_up_to(self.gradient.add(start), count)) } else { None };
            Loaded { input: load_up_to(self.input.add(start), count), gradient }
        }
    }

    /// # Safety
    /// As for `load`.
    #[inline(always)]
    unsafe fn map_single<V: Memory<T>>(self, start: usize, count: usize, affine: [V; 4]) {
        // SAFETY: the caller's promise.
        unsafe {
            let (value, to) = (self.load(start, count).apply(affine), self.output.add(start));
            if count >= V::LANES { value.store(to) } else { value.store_first(to, count) }
        }
    }

    /// # Safety
    /// As for `load_pair`. To bypass the cache, the output is aligned and `start` is a multiple of the pair.
    #[inline(always)]
    unsafe fn map_pair<V: Memory<T>>(self, start: usize, affines: [[V; 4]; 2], ahead: isize, bypass_cache: bool) {
        simd::prefetch(self.input.wrapping_add(start).wrapping_byte_offset(ahead));
        if BACKWARD {
            simd::prefetch(self.gradient.wrapping_add(start).wrapping_byte_offset(ahead));
        }
        // SAFETY: the caller's promise, and `map` finishes the streaming.
        unsafe {
            let ([first, second], to) = (self.load_pair(start), self.output.add(start));
            let pair = [first.apply(affines[0]), second.apply(affines[1])];
            if bypass_cache { V::stream_pair(pair, to) } else { V::store_pair(pair, to) }
        }
    }

    #[inline(always)]
    fn is_output_aligned(&self) -> bool {
        self.output.addr().is_multiple_of(CACHE_LINE)
    }

    #[inline(always)]
    fn skip(self, count: usize) -> Self {
        Self {
            input: self.input.wrapping_add(count),
            gradient: self.gradient.wrapping_add(count),
            output: self.output.wrapping_add(count),
        }
    }
}

/// # Safety
/// `count` elements at `from` are readable.
#[inline(always)]
unsafe fn load_up_to<T: Element, V: Memory<T>>(from: *const T, count: usize) -> V {
    // SAFETY: the caller's promise.
    unsafe { if count >= V::LANES { V::load(from) } else { V::load_first(from, count) } }
}

impl<V: simd::Vector> Loaded<V> {
    /// Adds to the linear and quadratic terms of [`Sums`].
    #[inline(always)]
    fn accumulate(self, center: V, [linear, quadratic]: &mut [V; 2]) {
        let distance = self.input - center;
        let factor = self.gradient.unwrap_or(distance);
        *linear = *linear + factor;
        *quadratic = factor.mul_add(distance, *quadratic);
    }

    /// Applies the fields of an [`Affine`], in their order.
    #[inline(always)]
    fn apply(self, [center, scale, shift, gradient_scale]: [V; 4]) -> V {
        let value = (self.input - center).mul_add(scale, shift);
        match self.gradient {
            Some(gradient) => gradient.mul_add(gradient_scale, value),
            None => value,
        }
    }
}
