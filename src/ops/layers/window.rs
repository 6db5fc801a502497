//! Where the windows of a convolution or a pool lie.

use crate::ops::expect::floats;
use opdock_sdk::compose::parts;
use opdock_sdk::{Result, Tensor, ensure};

/// The greatest window, stride, padding or dilation. It keeps every position that they give within an i64.
const LIMIT: i64 = i32::MAX as i64;

/// One spatial dimension. Tap `k` of window `p` reads the input's position `p * stride + k * dilation - padding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// Of the input.
    pub size: i64,
    /// Of the windows, which is the output's size.
    pub count: i64,
    pub taps: i64,
    pub stride: i64,
    pub padding: i64,
    pub dilation: i64,
}

impl Axis {
    /// The positions from a window's first tap to its last.
    pub fn span(&self) -> i64 {
        (self.taps - 1) * self.dilation + 1
    }

    /// The positions from the first window's first tap to the last window's last.
    pub fn reach(&self) -> i64 {
        (self.count - 1) * self.stride + self.span()
    }

    /// Whether no window reaches into the padding.
    pub fn is_inside(&self) -> bool {
        self.padding <= 0 && self.reach() - self.padding <= self.size
    }

    /// `count` of its windows, from `start`. Their padding is negative if they start inside the input.
    pub fn part(&self, start: i64, count: i64) -> Self {
        Self { count, padding: self.padding - start * self.stride, ..*self }
    }

    /// Without the taps at either end that read only padding in every window, but with at least one.
    pub fn trimmed(&self) -> Self {
        let last = (self.size - 1 + self.padding).div_euclid(self.dilation).clamp(0, self.taps - 1);
        let first = parts((self.padding - (self.count - 1) * self.stride).max(0), self.dilation).min(last);
        Self { taps: last - first + 1, padding: self.padding - first * self.dilation, ..*self }
    }

    /// Every tap of every window that reads the input rather than padding, in a few rectangles.
    pub fn inside_pieces(&self) -> Vec<TapRectangle> {
        let mut pieces = Vec::<TapRectangle>::new();
        for tap in 0..self.taps {
            let padding = self.padding - tap * self.dilation;
            let first_window = parts(padding.max(0), self.stride);
            let count = parts((self.size + padding).max(0), self.stride).min(self.count) - first_window;
            match pieces.last_mut() {
                _ if count <= 0 => {}
                Some(last) if (last.first_window, last.axis.count) == (first_window, count) => last.axis.taps += 1,
                _ => {
                    let axis = Self { taps: 1, padding, ..*self }.part(first_window, count);
                    pieces.push(TapRectangle { first_tap: tap, first_window, axis });
                }
            }
        }
        pieces
    }
}

/// Some of the taps of some of the windows.
#[derive(Clone, Copy)]
pub struct TapRectangle {
    pub first_tap: i64,
    pub first_window: i64,
    pub axis: Axis,
}

/// Each way to take one item from every list.
pub fn combinations<T: Copy>(lists: &[Vec<T>]) -> impl Iterator<Item = Vec<T>> {
    (0..lists.iter().map(Vec::len).product()).map(|mut number: usize| {
        Vec::from_iter(lists.iter().map(|list| {
            let item = list[number % list.len()];
            number /= list.len();
            item
        }))
    })
}

pub fn greatest_common_divisor(first: i64, second: i64) -> i64 {
    if second == 0 { first } else { greatest_common_divisor(second, first % second) }
}

/// The sizes after the batch and the channels.
pub fn spatial_sizes<'a>(name: &str, tensor: &'a Tensor) -> Result<&'a [i64]> {
    floats(name, tensor, 3..=5)?;
    Ok(&tensor.shape()[2..])
}

/// Requires a list to have `count` integers, from `least` up to the limit.
pub fn check_list(name: &str, list: &[i64], count: usize, least: i64) -> Result {
    ensure!(
        list.len() == count && list.iter().all(|value| (least..=LIMIT).contains(value)),
        "argument '{name}': expected {count} integers from {least} to {LIMIT}, got {:?}",
        &list[..list.len().min(8)]
    );
    Ok(())
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use proptest::prelude::*;

    pub fn axes() -> impl Strategy<Value = Axis> {
        (0..12i64, 1..8i64, 1..6i64, 1..5i64, -3..9i64, 1..5i64).prop_map(
            |(size, count, taps, stride, padding, dilation)| Axis { size, count, taps, stride, padding, dilation },
        )
    }

    /// The tap, window and position of each read of the input.
    pub fn reads(axis: &Axis) -> Vec<[i64; 3]> {
        let position = |tap, window| window * axis.stride + tap * axis.dilation - axis.padding;
        let all =
            (0..axis.taps).flat_map(|tap| (0..axis.count).map(move |window| [tap, window, position(tap, window)]));
        all.filter(|read| (0..axis.size).contains(&read[2])).collect()
    }

    proptest! {
        #![proptest_config(crate::runtime::strategies::seeded(512))]
        #[test]
        fn the_pieces_are_inside_and_read_all_that_the_axis_does(axis in axes()) {
            let mut found = Vec::new();
            for TapRectangle { first_tap, first_window, axis } in axis.inside_pieces() {
                prop_assert!(axis.is_inside());
                found.extend(reads(&axis).iter().map(|[tap, window, at]| [first_tap + tap, first_window + window, *at]));
            }
            prop_assert_eq!(found, reads(&axis));
        }

        #[test]
        fn trimming_keeps_every_read(axis in axes()) {
            let places = |axis: &Axis| Vec::from_iter(reads(axis).iter().map(|&[_, window, at]| [window, at]));
            prop_assert_eq!(places(&axis.trimmed()), places(&axis));
            prop_assert!(axis.part(0, 1).trimmed().taps <= axis.size.max(1));
        }
    }
}
