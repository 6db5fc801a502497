//! Kernels whose vectors run along one channel. They visit every channel at a few outer positions before moving on:
//! that follows a contiguous tensor through memory.

use super::bounds::{Orientation, STREAMS, Tile};
use super::channel::{Affine, Sums};
use super::form::{Form, Pair};
use super::run::{Run, TwoRuns, two_at_a_time};
use super::table::Room;
use crate::batch_norm::bundle::WIDTH;
use crate::simd::{Element, MAX_LANES, Memory, Real, Vector};

const MAX_CHANNELS: usize = Orientation::Planes.max_channels();
/// A span of fewer pairs does not repay the step that aligns it.
const MIN_ALIGNED_PAIRS: usize = 16;

#[inline(always)]
fn runs<F: Form, const N: usize>(tile: &Tile, channel: usize, outer: usize) -> [Run<F>; N] {
    std::array::from_fn(|row| Run::at(tile, channel, outer + row, 0))
}

/// The first `length` elements of a channel's first `rows` runs.
#[derive(Clone, Copy)]
struct Sample {
    rows: usize,
    length: usize,
    weight: f64,
}

impl Sample {
    /// An outlier among `m` samples adds `positions / m²` times its own square to the sums, so `m` grows as a root.
    #[inline(always)]
    fn of<F: Form>(tile: &Tile) -> Self {
        let wanted = (tile.outer * tile.inner).isqrt().div_ceil(2);
        let length = wanted.div_ceil(tile.outer.min(STREAMS)).next_multiple_of(F::PAIR).min(tile.inner);
        let rows = wanted.div_ceil(length).min(tile.outer);
        Self { rows, length, weight: 1.0 / (rows * length) as f64 }
    }

    /// # Safety
    /// The channel lies in the tile.
    #[inline(always)]
    unsafe fn mean<F: Form>(self, tile: &Tile, channel: usize) -> F::Scalar {
        let mut sum = F::Vector::zero();
        for outer in 0..self.rows {
            let run = Run::<F>::at(tile, channel, outer, 0);
            let mut start = 0;
            while start < self.length {
                // SAFETY: the run has `length` elements.
                let pair = unsafe { run.load(start, F::PAIR.min(self.length - start)) }.input;
                sum = sum + (pair[0] + pair[1]);
                start += F::PAIR;
            }
        }
        sum.sum() * Real::from_f64(self.weight)
    }
}

/// # Safety
/// As for [`super::reduce`].
#[inline(always)]
pub unsafe fn reduce<F: Form>(tile: &Tile, sums: &mut [Sums]) {
    let ones = [F::Element::narrow(Real::from_f64(1.0)); 2 * MAX_LANES];
    // SAFETY: `ones` holds a whole pair.
    let tail_mask: Pair<F> = unsafe { Memory::load_pair_first(ones.as_ptr(), tile.inner % F::PAIR) };
    let sample = Sample::of::<F>(tile);
    let mut centers = [F::Scalar::default(); MAX_CHANNELS];
    let mut room = Room::<f32, { 2 * MAX_LANES * MAX_CHANNELS }>::new();
    let totals = room.entries(tile.channels);
    totals.iter_mut().for_each(|total| _ = total.write([F::Vector::zero(); 2]));
    // SAFETY: every entry is written.
    let totals = unsafe { totals.assume_init_mut() };
    let mut outer = 0;
    while outer < tile.outer {
        let rows = match tile.outer - outer {
            STREAMS.. => STREAMS,
            2.. => 2,
            _ => 1,
        };
        for (channel, (center, total)) in centers.iter_mut().zip(totals.iter_mut()).enumerate() {
            // SAFETY: the runs lie in the tile.
            unsafe {
                if outer == 0 {
                    *center = match F::BACKWARD {
                        true => Real::from_f64(sums[channel / WIDTH].center.0[channel % WIDTH]),
                        false => sample.mean::<F>(tile, channel),
                    };
                }
                let (center, length) = (F::Vector::splat(*center), tile.inner);
                match rows {
                    STREAMS => reduce_runs(&runs::<F, STREAMS>(tile, channel, outer), length, center, tail_mask, total),
                    2 => reduce_runs(&runs::<F, 2>(tile, channel, outer), length, center, tail_mask, total),
                    _ => reduce_alone(Run::<F>::at(tile, channel, outer, 0), length, center, tail_mask, total),
                }
            }
        }
        outer += rows;
    }
    for ((centers, totals), sums) in centers.chunks(WIDTH).zip(totals.chunks(WIDTH)).zip(sums) {
        let mut own = Sums::default();
        for (lane, (&center, [linear, quadratic])) in centers.iter().zip(totals).enumerate() {
            own.center.0[lane] = center.into();
            own.linear.0[lane] = linear.sum().into();
            own.quadratic.0[lane] = quadratic.sum().into();
        }
        if F::BACKWARD { sums.add(&own) } else { sums.add_recentered(&own, (tile.outer * tile.inner) as f64) }
    }
}

/// The runs take turns on two chains of additions, which hides their latency.
///
/// # Safety
/// Each run has `length` elements.
#[inline(always)]
unsafe fn reduce_runs<F: Form>(
    runs: &[Run<F>],
    length: usize,
    center: F::Vector,
    tail_mask: Pair<F>,
    total: &mut [F::Vector; 2],
) {
    let mut chains = [[[F::Vector::zero(); 2]; 2]; 2];
    let mut start = 0;
    // SAFETY: each load is preceded by a check that it ends within the runs.
    unsafe {
        while start + F::PAIR <= length {
            for (row, run) in runs.iter().enumerate() {
                run.load(start, F::PAIR).accumulate([center; 2], &mut chains[row % 2]);
            }
            start += F::PAIR;
        }
        if start < length {
            // Lanes past the end load as 0, so their centre must be 0 too.
            let center = [center * tail_mask[0], center * tail_mask[1]];
            for (row, run) in runs.iter().enumerate() {
                run.load(start, length % F::PAIR).accumulate(center, &mut chains[row % 2]);
            }
        }
    }
    for (term, total) in total.iter_mut().enumerate() {
        let [first, second] = [chains[0][term], chains[1][term]];
        *total = *total + ((first[0] + first[1]) + (second[0] + second[1]));
    }
}

/// A run with no others beside it is folded in two.
///
/// # Safety
/// The run has `length` elements.
#[inline(always)]
unsafe fn reduce_alone<F: Form>(
    run: Run<F>,
    length: usize,
    center: F::Vector,
    tail_mask: Pair<F>,
    total: &mut [F::Vector; 2],
) {
    let half = length / (2 * F::PAIR) * F::PAIR;
    // SAFETY: the halves and the rest make up the run.
    unsafe {
        reduce_runs(&[run.skip(0), run.skip(half)], half, center, tail_mask, total);
        reduce_runs(&[run.skip(2 * half)], length - 2 * half, center, tail_mask, total);
    }
}

/// # Safety
/// As for [`super::map`], and the thread finishes the streaming afterwards.
#[inline(always)]
pub unsafe fn map<F: Form>(tile: &Tile, affines: &[Affine]) {
    let mut rounded = [[F::Scalar::default(); MAX_CHANNELS]; 4];
    for (field, rounded) in rounded.iter_mut().enumerate() {
        for (rounded, affine) in rounded.as_chunks_mut::<WIDTH>().0.iter_mut().zip(affines) {
            // Hidden from the compiler, which would otherwise vectorise the loop over bundles, with slow gathers.
            *rounded = std::hint::black_box(affine).fields()[field].0.map(Real::from_f64);
        }
    }
    let mut signs = [F::Element::default(); 4 * MAX_LANES];
    signs[..2 * MAX_LANES].fill(F::Element::narrow(Real::from_f64(-1.0)));
    let channels = if tile.has_adjacent_planes() && tile.inner >= F::PAIR { tile.channels } else { 1 };
    let span = Span::<F> { affines: &rounded, channels, plane: tile.inner, signs: &signs };
    let is_long = channels * tile.inner >= MIN_ALIGNED_PAIRS * F::PAIR;
    for [first, second] in two_at_a_time(tile.outer, tile.outer / 2) {
        for channel in (0..tile.channels).step_by(channels) {
            let runs = [Run::<F>::at(tile, channel, first, 0), Run::at(tile, channel, second, 0)];
            let head = if is_long { runs[0].unaligned_head() } else { 0 };
            let runs = TwoRuns::new(runs, first == second, (tile.bypass_cache && is_long).then_some(head));
            // SAFETY: the span lies in the tile, and a long span's planes have more than a pair.
            unsafe { span.map(&runs, channel, head) };
        }
    }
}

/// Planes that follow each other, taken as one run, so that vectors stay whole and aligned whatever a plane's size.
struct Span<'a, F: Form> {
    /// Each field of `Affine`, for all of the tile's channels.
    affines: &'a [[F::Scalar; MAX_CHANNELS]; 4],
    channels: usize,
    /// If there are several, at least a pair of vectors: so a pair never holds more than two channels.
    plane: usize,
    /// Negative in the first half.
    signs: &'a [F::Element; 4 * MAX_LANES],
}

impl<F: Form> Span<'_, F> {
    /// Maps the planes from the channel `first` on. The first step has only `head` elements, unless that is 0.
    ///
    /// # Safety
    /// The runs have all the planes, and `head` is less than a pair and than a plane.
    #[inline(always)]
    unsafe fn map(&self, runs: &TwoRuns<F>, first: usize, head: usize) {
        let (mut start, mut end) = (head, self.plane);
        let mut affine = self.splat(first);
        let mut later = first + 1..first + self.channels;
        // SAFETY: every access ends within its plane, or else within the next one.
        unsafe {
            if head > 0 {
                runs.map(0, head % F::PAIR, &affine);
            }
            loop {
                while start + F::PAIR <= end {
                    runs.map(start, F::PAIR, &affine);
                    start += F::PAIR;
                }
                let Some(next) = later.next() else { break };
                let next = self.splat(next);
                if start < end {
                    let signs: Pair<F> = Memory::load_pair(self.signs.as_ptr().add(2 * MAX_LANES - (end - start)));
                    runs.map(start, F::PAIR, &select::<F>(signs, affine, next));
                    start += F::PAIR;
                }
                (affine, end) = (next, end + self.plane);
            }
            if start < end {
                runs.map(start, (end - start) % F::PAIR, &affine);
            }
        }
    }

    #[inline(always)]
    fn splat(&self, channel: usize) -> [Pair<F>; 4] {
        let mut affine = [[F::Vector::zero(); 2]; 4];
        for (pair, values) in affine.iter_mut().zip(self.affines) {
            *pair = [F::Vector::splat(values[channel]); 2];
        }
        affine
    }
}

#[inline(always)]
fn select<F: Form>(signs: Pair<F>, if_negative: [Pair<F>; 4], mut otherwise: [Pair<F>; 4]) -> [Pair<F>; 4] {
    for (then, otherwise) in if_negative.iter().zip(&mut otherwise) {
        *otherwise = [signs[0].if_negative(then[0], otherwise[0]), signs[1].if_negative(then[1], otherwise[1])];
    }
    otherwise
}
