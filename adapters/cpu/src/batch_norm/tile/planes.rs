//! Kernels whose vectors run along one channel. They visit every channel at one outer position before the next, which
//! is the order of a contiguous tensor in memory.

use super::{Affine, INPUT, Orientation, Run, Sums, Tile, load_up_to};
use crate::simd::{Element, MAX_LANES, Memory, Real};

const MAX_CHANNELS: usize = Orientation::Planes.max_channels();

/// # Safety
/// As for [`super::reduce`].
#[inline(always)]
pub unsafe fn reduce<T: Element, V: Memory<T>, const BACKWARD: bool>(tile: &Tile, sums: &mut [Sums]) {
    let sums = &mut sums[..tile.channels];
    let mut centers = [T::Scalar::default(); MAX_CHANNELS];
    let sampled = tile.inner.min(V::LANES);
    let sample_weight = V::splat(Real::from_f64(1.0 / sampled as f64));
    for (channel, center) in centers[..tile.channels].iter_mut().enumerate() {
        *center = if BACKWARD {
            Real::from_f64(sums[channel].center)
        } else {
            // SAFETY: the run has that many elements.
            (unsafe { load_up_to::<T, V>(tile.operands[INPUT].at(channel, 0, 0), sampled) } * sample_weight).sum()
        };
    }
    let ones = [T::narrow(Real::from_f64(1.0)); MAX_LANES];
    // SAFETY: `ones` holds a whole vector.
    let tail_mask = unsafe { V::load_first(ones.as_ptr(), tile.inner % V::LANES) };
    let mut totals = [[V::zero(); 2]; MAX_CHANNELS];
    for outer in 0..tile.outer {
        for channel in 0..tile.channels {
            let run = Run::<T, BACKWARD>::at(tile, channel, outer, 0);
            // SAFETY: the run lies in the tile.
            unsafe { reduce_run(run, tile.inner, V::splat(centers[channel]), tail_mask, &mut totals[channel]) };
        }
    }
    for ((sums, center), [linear, quadratic]) in sums.iter_mut().zip(centers).zip(&totals) {
        let own = Sums { center: center.into(), linear: linear.sum().into(), quadratic: quadratic.sum().into() };
        if BACKWARD { sums.add(own) } else { sums.add_recentered(own, (tile.outer * tile.inner) as f64) }
    }
}

/// # Safety
/// The run has `length` elements.
#[inline(always)]
unsafe fn reduce_run<T: Element, V: Memory<T>, const BACKWARD: bool>(
    run: Run<T, BACKWARD>,
    length: usize,
    center: V,
    tail_mask: V,
    total: &mut [V; 2],
) {
    // Four chains of additions, to hide their latency.
    let [mut a, mut b, mut c, mut d] = [[V::zero(); 2]; 4];
    let mut start = 0;
    // SAFETY: each load is preceded by a check that it ends within the run.
    unsafe {
        while start + 4 * V::LANES <= length {
            let (first, second) = (run.load_pair(start), run.load_pair(start + 2 * V::LANES));
            first[0].accumulate(center, &mut a);
            first[1].accumulate(center, &mut b);
            second[0].accumulate(center, &mut c);
            second[1].accumulate(center, &mut d);
            start += 4 * V::LANES;
        }
        if start + 2 * V::LANES <= length {
            let pair = run.load_pair(start);
            pair[0].accumulate(center, &mut a);
            pair[1].accumulate(center, &mut b);
            start += 2 * V::LANES;
        }
        if start + V::LANES <= length {
            run.load(start, V::LANES).accumulate(center, &mut c);
            start += V::LANES;
        }
        if start < length {
            // Lanes past the end load as 0, so their centre must be 0 too.
            run.load(start, (length - start) % V::LANES).accumulate(center * tail_mask, &mut d);
        }
    }
    total[0] = total[0] + ((a[0] + b[0]) + (c[0] + d[0]));
    total[1] = total[1] + ((a[1] + b[1]) + (c[1] + d[1]));
}

/// # Safety
/// As for [`super::map`].
#[inline(always)]
pub unsafe fn map<T: Element, V: Memory<T>, const BACKWARD: bool>(tile: &Tile, affines: &[Affine]) {
    let mut rounded = [[T::Scalar::default(); 4]; MAX_CHANNELS];
    for (rounded, affine) in rounded.iter_mut().zip(affines) {
        *rounded = [affine.center, affine.scale, affine.shift, affine.gradient_scale].map(Real::from_f64);
    }
    for outer in 0..tile.outer {
        for (channel, &[center, scale, shift, gradient_scale]) in rounded[..tile.channels].iter().enumerate() {
            let affine = [V::splat(center), V::splat(scale), V::splat(shift), V::splat(gradient_scale)];
            // SAFETY: the run lies in the tile.
            unsafe { map_run(Run::<T, BACKWARD>::at(tile, channel, outer, 0), tile.inner, affine) };
        }
    }
}

/// # Safety
/// The run has `length` elements.
#[inline(always)]
unsafe fn map_run<T: Element, V: Memory<T>, const BACKWARD: bool>(
    run: Run<T, BACKWARD>,
    length: usize,
    affine: [V; 4],
) {
    let mut start = 0;
    // SAFETY: each access is preceded by a check that it ends within the run.
    unsafe {
        let Some(last_start) = length.checked_sub(2 * V::LANES) else {
            while start < length {
                run.store(start, length - start, run.load(start, length - start).apply(affine));
                start += V::LANES;
            }
            return;
        };
        // The last pair may overlap the one before it, so it is read before anything is written in place.
        let last = run.load_pair(last_start);
        let last = [last[0].apply(affine), last[1].apply(affine)];
        while start < last_start {
            let pair = run.load_pair(start);
            V::store_pair([pair[0].apply(affine), pair[1].apply(affine)], run.output.add(start));
            start += 2 * V::LANES;
        }
        V::store_pair(last, run.output.add(last_start));
    }
}
