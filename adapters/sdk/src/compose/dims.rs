//! A list that needs no allocation.

use crate::abi::OPDOCK_MAX_DIMS;
use std::ops::{Deref, DerefMut};

const MAX_DIMS: usize = OPDOCK_MAX_DIMS as usize;

/// A value for each dimension, on the stack. It panics if it is given more than `OPDOCK_MAX_DIMS`.
#[derive(Clone, Copy, Default)]
pub struct Dims<T = i64> {
    items: [T; MAX_DIMS],
    len: usize,
}

impl<T> Dims<T> {
    pub fn push(&mut self, item: T) {
        self.items[self.len] = item;
        self.len += 1;
    }

    pub fn insert(&mut self, dim: usize, item: T) {
        self.push(item);
        self[dim..].rotate_right(1);
    }

    pub fn remove(&mut self, dim: usize) {
        self[dim..].rotate_left(1);
        self.len -= 1;
    }
}

impl<T> Deref for Dims<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items[..self.len]
    }
}

impl<T> DerefMut for Dims<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.items[..self.len]
    }
}

impl<T: Default> FromIterator<T> for Dims<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut dims = Self::default();
        items.into_iter().for_each(|item| dims.push(item));
        dims
    }
}

impl<T: Default + Copy> From<&[T]> for Dims<T> {
    fn from(items: &[T]) -> Self {
        let mut dims = Self { len: items.len(), ..Self::default() };
        dims.copy_from_slice(items);
        dims
    }
}
