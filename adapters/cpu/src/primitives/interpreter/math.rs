//! Functions of f32.

use super::lanes::Function;
use crate::simd::Simd;

pub struct Exp;

impl Function for Exp {
    fn approximate<S: Simd>(x: f32) -> f32 {
        x.exp()
    }
}
