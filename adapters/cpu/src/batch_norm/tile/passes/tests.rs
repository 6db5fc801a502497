//! The tile kernels against scalar f64, with AVX-512's numbers of lanes as well as each instruction set's own.

use super::*;
use crate::batch_norm::bundle::{Bundle, WIDTH, bundles};
use crate::batch_norm::tile::Operand;
use crate::simd::{CACHE_LINE, Portable, Real};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const FILLER: f64 = 99.0;
const MASK_FILLER: u8 = 0xa5;

struct Wide;

impl Launcher for Wide {
    fn launch(kernel: impl Kernel<Output = ()>) {
        kernel.run::<Portable<16, 8>>();
    }
}

/// A dense or padded tile, with small whole numbers in it so that only the sampled centre is rounded.
#[derive(Clone, Copy, Debug)]
struct Case {
    orientation: Orientation,
    channels: usize,
    outer: usize,
    inner: usize,
    padding: usize,
    /// Elements from the start of a cache line to the outputs.
    misalignment: usize,
    bypass_cache: bool,
    has_centers: bool,
    is_backward: bool,
    is_fused: bool,
}

/// Where an element lies.
struct Place {
    channel: usize,
    offset: usize,
    mask_byte: usize,
    mask_bit: usize,
}

impl Case {
    /// For the channels and the outer and inner positions. One step along a run takes `unit`, and a run takes `run`.
    fn strides_of(self, unit: usize, run: impl Fn(usize) -> usize) -> [usize; 3] {
        match self.orientation {
            Orientation::Planes => [run(self.inner), self.channels * run(self.inner), unit],
            Orientation::Columns => [unit, self.inner * run(self.channels), run(self.channels)],
        }
    }

    fn strides(self) -> [usize; 3] {
        self.strides_of(1, |length| length + self.padding)
    }

    fn mask_strides(self) -> [usize; 3] {
        self.strides_of(0, |length| length.div_ceil(8) + self.padding)
    }

    fn elements(self) -> impl Iterator<Item = Place> {
        (0..self.channels * self.outer * self.inner).map(move |index| {
            let (channel, position) = (index % self.channels, index / self.channels);
            let (outer, inner) = (position / self.inner, position % self.inner);
            let offset = |strides: [usize; 3]| channel * strides[0] + outer * strides[1] + inner * strides[2];
            let along_run = if self.orientation == Orientation::Planes { inner } else { channel };
            let mask_byte = offset(self.mask_strides()) + along_run / 8;
            Place { channel, offset: offset(self.strides()), mask_byte, mask_bit: along_run % 8 }
        })
    }

    /// The fields of a channel's `Affine`.
    fn fields(self, channel: usize) -> [f64; 4] {
        let center_period = if self.has_centers { 7 } else { 1 };
        let [center, scale, shift, gradient_scale] = [center_period, 3, 11, 4].map(|period| (channel % period) as f64);
        [center, scale, shift - 12.0, gradient_scale]
    }

    fn affines(self) -> Vec<Affine> {
        let affine = |first: usize| {
            let [center, scale, shift, gradient_scale] =
                [0, 1, 2, 3].map(|field| Bundle::from_fn(|lane| self.fields(first + lane)[field]));
            Affine { center, scale, shift, gradient_scale }
        };
        bundles(0..self.channels).map(|bundle| affine(bundle.start)).collect()
    }

    fn tile<T>(self, dtype: Float, data: [*mut T; 4], mask: *mut u8) -> Tile {
        let operand = |address: *mut u8, strides: [usize; 3]| {
            let [channel, outer, inner] = strides.map(|stride| stride as isize);
            Operand { address, channel, outer, inner }
        };
        let [input, second_input, output, second_output] =
            data.map(|address| operand(address.cast(), self.strides().map(|stride| stride * size_of::<T>())));
        let Self { orientation, channels, outer, inner, bypass_cache, is_backward, is_fused, .. } = self;
        let only_if = |is_present: bool, operand: Operand| if is_present { operand } else { Operand::default() };
        let operands = [
            input,
            only_if(is_backward || is_fused, second_input),
            output,
            only_if(is_backward && is_fused, second_output),
            only_if(is_fused, operand(mask, self.mask_strides())),
        ];
        Tile { dtype, orientation, channels, outer, inner, operands, is_backward, is_fused, bypass_cache }
    }

    fn check<T: Element, L: Launcher>(self, dtype: Float) {
        let length = self.outer * self.strides()[1];
        let narrow = |value: f64| T::narrow(Real::from_f64(value));
        let (x, second) = (|at: usize| (at * 7 % 23) as f64, |at: usize| (at % 5) as f64);
        let [mut input, mut second_input] =
            [&x as &dyn Fn(usize) -> f64, &second].map(|value| (0..length).map(value).map(narrow).collect::<Vec<T>>());
        let mut memories = [0, 1].map(|_| vec![narrow(FILLER); length + 2 * CACHE_LINE]);
        let mut outputs = memories.each_mut().map(|memory| {
            let first = memory.as_ptr().align_offset(CACHE_LINE) + self.misalignment;
            &mut memory[first..]
        });
        let mask_byte = |at: usize| if self.is_backward { (at * 89) as u8 } else { MASK_FILLER };
        let mut mask = Vec::from_iter((0..self.outer * self.mask_strides()[1] + 4).map(mask_byte));

        let mut expected_sums = vec![[0.0; 2]; self.channels];
        let mut expected_outputs = outputs.each_ref().map(|output| vec![FILLER; output.len()]);
        let mut expected_mask = mask.clone();
        if self.is_fused && !self.is_backward {
            self.elements().for_each(|place| expected_mask[place.mask_byte] = 0);
        }
        for Place { channel, offset, mask_byte, mask_bit } in self.elements() {
            let [center, scale, shift, gradient_scale] = self.fields(channel);
            let distance = x(offset) - center;
            let is_kept = !self.is_fused || mask[mask_byte] >> mask_bit & 1 == 1;
            let dy = if is_kept { second(offset) } else { 0.0 };
            let factor = if self.is_backward { dy } else { distance };
            expected_sums[channel][0] += factor;
            expected_sums[channel][1] += factor * distance;
            let mut value = distance * scale + shift;
            if self.is_backward {
                value += dy * gradient_scale;
                expected_outputs[1][offset] = if self.is_fused { dy } else { FILLER };
            } else if self.is_fused {
                value = (value + second(offset)).max(0.0);
                expected_mask[mask_byte] |= u8::from(value > 0.0) << mask_bit;
            }
            expected_outputs[0][offset] = value;
        }

        let [output, second_output] = outputs.each_mut().map(|output| output.as_mut_ptr());
        let data = [input.as_mut_ptr(), second_input.as_mut_ptr(), output, second_output];
        let tile = self.tile(dtype, data, mask.as_mut_ptr());
        let affines = self.affines();
        let mut sums: Vec<Sums> = affines.iter().map(|affine| Sums::about(affine.center)).collect();
        run_typed::<T, L>(&tile, Pass::Reduce(&mut sums));
        run_typed::<T, L>(&tile, Pass::Map(&affines));

        let widen = |output: &mut [T]| Vec::from_iter(output.iter().map(|value| value.widen().into()));
        assert_eq!(outputs.map(widen), expected_outputs);
        assert_eq!(mask, expected_mask);
        let allowed = 2e-5 * (self.outer * self.inner) as f64;
        for (channel, expected) in expected_sums.into_iter().enumerate() {
            let actual =
                [sums[channel / WIDTH].linear, sums[channel / WIDTH].quadratic].map(|it| it.0[channel % WIDTH]);
            assert!((actual[0] - expected[0]).abs() <= allowed, "{actual:?} is not {expected:?}");
            assert!((actual[1] - expected[1]).abs() <= 50.0 * allowed, "{actual:?} is not {expected:?}");
        }
    }

    fn check_all<T: Element>(self, dtype: Float) {
        simd::for_each_isa(|_| self.check::<T, Chosen>(dtype));
        self.check::<T, Wide>(dtype);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::with_cases(160)
    })]

    #[test]
    fn kernels_match_scalar_arithmetic(
        is_planar: bool,
        along in prop_oneof![1..200usize, (1..24usize).prop_map(|bytes| 8 * bytes)],
        across in 1..10usize,
        outer in 1..7usize,
        padding in prop_oneof![2 => Just(0usize), 1 => Just(3)],
        misalignment in prop_oneof![Just(0usize), Just(8), 1..32usize],
        (bypass_cache, has_centers, is_backward, is_fused) in any::<(bool, bool, bool, bool)>(),
    ) {
        let (orientation, channels, inner) =
            if is_planar { (Orientation::Planes, across, along) } else { (Orientation::Columns, along, across) };
        let case = Case {
            orientation, channels, outer, inner, padding, misalignment, bypass_cache, has_centers,
            is_backward, is_fused,
        };
        case.check_all::<f16>(Float::F16);
        case.check_all::<bf16>(Float::BF16);
        case.check_all::<f32>(Float::F32);
        case.check_all::<f64>(Float::F64);
    }
}
