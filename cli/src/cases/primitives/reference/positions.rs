//! Positions in row-major tensors.

/// The coordinates of the element at a row-major offset.
pub fn position_of(offset: usize, shape: &[i64]) -> Vec<i64> {
    let mut position = vec![0; shape.len()];
    let mut rest = offset as i64;
    for (coordinate, size) in position.iter_mut().zip(shape).rev() {
        *coordinate = rest % size;
        rest /= size;
    }
    position
}

/// In row-major order.
pub fn each_position(shape: &[i64]) -> impl Iterator<Item = Vec<i64>> {
    (0..shape.iter().product::<i64>() as usize).map(|offset| position_of(offset, shape))
}

/// The row-major offset of the element that a tensor of `shape` has at `position` once it is broadcast.
pub fn broadcast_offset(position: &[i64], shape: &[i64]) -> usize {
    let own = &position[position.len() - shape.len()..];
    own.iter().zip(shape).fold(0, |offset, (&at, &size)| offset * size + if size == 1 { 0 } else { at }) as usize
}
