//! `matmul` over transposes, batches, sizes and scales.

use super::data::{element_of, ordinary};
use super::reference::{Known, broadcast_offset, combine, each_position, reduce};
use crate::client::DType;
use crate::harness::{
    Array, Expected, Placement, Precision, RawArray, Requirement, Sample, Session, Stop, Suite, Trial,
};
use fastrand::Rng;
use opdock_sdk::compose::Combine;

const FLOATS: [DType; 4] = [DType::F32, DType::F16, DType::BF16, DType::F64];

/// The shapes and scalars of one call.
#[derive(Clone)]
struct Product {
    dtype: DType,
    is_output_wide: bool,
    /// Of `a`, of `b` and of the output.
    batches: [Vec<i64>; 3],
    /// `M`, `K` and `N`.
    sizes: [i64; 3],
    c_shape: Option<Vec<i64>>,
    alpha: f64,
    beta: f64,
}

pub fn add(suite: &mut Suite) {
    suite.add_operator("matmul", &FLOATS, sample_trial);
    for dtype in FLOATS {
        let name = |case: &str| format!("matmul/{dtype}/{case}");
        suite.add(name("transposes"), move |session| transposes(session, dtype));
        suite.add(name("sizes"), move |session| {
            let sizes = [[1, 1, 1], [1, 300, 1], [1, 70, 67], [67, 70, 1], [19, 1, 33], [32, 16, 64], [9, 530, 17]];
            run_each(session, sizes.map(|sizes| Product::new(dtype, sizes)))
        });
        suite.add(name("beta_zero"), move |session| beta_zero(session, dtype));
        suite.add(name("special_values"), move |session| special_values(session, dtype));
    }
    for dtype in [DType::F16, DType::BF16] {
        suite.add(format!("matmul/{dtype}/f32_output"), move |session| {
            let product = Product { is_output_wide: true, ..Product::new(dtype, [9, 37, 19]) };
            run_each(session, [product.clone(), product.adding(&[9, 19], 0.5)])
        });
        suite.add(format!("matmul/{dtype}/wide_accumulation"), move |session| wide_accumulation(session, dtype));
        suite.add(format!("matmul/{dtype}/rounding"), move |session| rounding(session, dtype));
    }
    for dtype in [DType::I64, DType::I32, DType::U8, DType::Bool] {
        suite.add(format!("matmul/{dtype}/contiguous"), move |session| {
            integers(&mut session.random, dtype).run_all(session, [Placement::Contiguous])
        });
    }
    let small = || Product::new(DType::F32, [5, 7, 3]);
    suite.add("matmul/batches", move |session| {
        let batches: [[&[i64]; 3]; 6] = [
            [&[4], &[4], &[4]],
            [&[4], &[], &[4]],
            [&[], &[4], &[4]],
            [&[2, 1], &[1, 3], &[2, 3]],
            [&[1], &[1], &[3]],
            [&[2, 1, 3, 1], &[2, 1, 2], &[2, 2, 3, 2]],
        ];
        run_each(session, batches.map(|batches| Product { batches: batches.map(<[i64]>::to_vec), ..small() }))
    });
    suite.add("matmul/bias", move |session| {
        let batched = Product { batches: [vec![2], vec![2], vec![2]], ..small() };
        run_each(session, [&[3][..], &[5, 1], &[], &[5, 3], &[2, 1, 3]].map(|shape| batched.clone().adding(shape, 1.0)))
    });
    suite.add_far("matmul", |random| {
        let product = Product { batches: [vec![2], vec![2], vec![2]], ..Product::new(DType::F32, [2, 2, 2]) };
        product.adding(&[2, 2, 2], 1.0).trial(random)
    });
    suite.add("matmul/empty", |session| {
        let no_depth = Product::new(DType::F32, [3, 0, 5]);
        for product in [no_depth.clone(), no_depth.adding(&[5], 2.0), Product::new(DType::F32, [0, 3, 5])] {
            product.trial(&mut session.random).citing(Requirement::Empty).run(session, Placement::Contiguous)?;
        }
        Ok(())
    });
    suite.add_if_native("matmul/repeatable".into(), sample_trial, Placement::Contiguous, |session, _| {
        let trial = Product::new(DType::F32, [2, 9001, 3]).trial(&mut session.random);
        Ok(trial.run_repeatedly(session, Placement::Contiguous, 3)?)
    });
    suite.add_large("matmul/many_tiles".into(), sample_trial, Placement::Contiguous, |session, dtype| {
        run_each(session, [Product::new(dtype, [131, 67, 133]).adding(&[133], 1.0)])
    });
    suite.add_large("matmul/many_batches".into(), sample_trial, Placement::Contiguous, |session, dtype| {
        let product = Product { batches: [vec![701], vec![701], vec![701]], ..Product::new(dtype, [2, 3, 2]) };
        let trial = product.trial(&mut session.random);
        session.scale_up_to(100, |session, tiles| trial.run_tiled(session, Placement::Contiguous, |_| Some(0), tiles))
    });
    suite.add("matmul/f16/huge", |session| {
        let trial = Product::new(DType::F16, [7, 1024, 1]).trial(&mut session.random);
        trial.run_huge(session, Placement::Contiguous, |operand| (operand.name != "b").then_some(0))
    });
}

impl Product {
    fn new(dtype: DType, sizes: [i64; 3]) -> Self {
        Self { dtype, is_output_wide: false, batches: Default::default(), sizes, c_shape: None, alpha: 1.0, beta: 0.0 }
    }

    fn adding(self, c_shape: &[i64], beta: f64) -> Self {
        Self { c_shape: Some(c_shape.to_vec()), beta, ..self }
    }

    fn output_dtype(&self) -> DType {
        if self.is_output_wide { DType::F32 } else { self.dtype }
    }

    /// Of `a`, of `b` and of the output.
    fn shapes(&self) -> [Vec<i64>; 3] {
        let [rows, depth, columns] = self.sizes;
        let matrices = [[rows, depth], [depth, columns], [rows, columns]];
        [0, 1, 2].map(|at| [&self.batches[at][..], &matrices[at]].concat())
    }

    fn factors(&self, random: &mut Rng, low: f64, high: f64) -> [Array; 2] {
        [0, 1].map(|at| Array::uniform(random, self.dtype, &self.shapes()[at], low, high))
    }

    fn trial(&self, random: &mut Rng) -> Trial {
        let factors = self.factors(random, -1.0, 1.0);
        let c = self.c_shape.as_ref().map(|shape| Array::uniform(random, self.output_dtype(), shape, -1.0, 1.0));
        self.trial_of(&factors, c)
    }

    fn trial_of(&self, [a, b]: &[Array; 2], c: Option<Array>) -> Trial {
        let [_, _, shape] = self.shapes();
        let [rows, depth, columns] = self.sizes.map(|size| size as usize);
        let precision = Precision::of(self.dtype);
        let expected = each_position(&shape).map(|position| {
            let (batch, &[row, column]) = position.split_last_chunk().expect("a matrix has two dimensions");
            let a_row = (broadcast_offset(batch, &self.batches[0]) * rows + row as usize) * depth;
            let b_column = broadcast_offset(batch, &self.batches[1]) * depth * columns + column as usize;
            let sum = precision.sum((0..depth).map(|at| a.values[a_row + at] * b.values[b_column + at * columns]));
            let addend = match &c {
                Some(c) if self.beta != 0.0 => self.beta * c.values[broadcast_offset(&position, &c.shape)],
                _ => 0.0,
            };
            // A kernel may start its sum with the addend.
            let error = self.alpha.abs() * sum.error() + precision.summation(depth, addend.abs());
            let value = self.alpha * sum.value + addend;
            Expected::within(value, if value.is_finite() { error } else { 0.0 })
        });
        let mut trial = Trial::new("matmul");
        trial.input("a", a);
        trial.input("b", b);
        trial.optional_input("c", &c);
        trial.real("alpha", self.alpha);
        trial.real("beta", self.beta);
        let call = format!("it is {} * {:?} @ {:?} + {} * c", self.alpha, a.shape, b.shape, self.beta);
        let output = trial.output("output", self.output_dtype(), &shape, expected).explained_by(move |_| call.clone());
        if self.c_shape.as_ref() == Some(&shape) {
            output.may_alias("c", 0);
        }
        trial
    }
}

fn sample_trial(sample: Sample, random: &mut Rng) -> Trial {
    let sizes = if sample.has_round_sizes { [8, 16, 16] } else { [5, 7, 3] };
    let (alpha, beta) = if sample.has_other_scalars { (-1.5, 2.0) } else { (0.75, -0.5) };
    let product = Product { batches: [vec![2], vec![2], vec![2]], alpha, ..Product::new(sample.dtype, sizes) };
    product.adding(&[2, sizes[0], sizes[2]], beta).trial(random)
}

fn run_each(session: &mut Session, products: impl IntoIterator<Item = Product>) -> Result<(), Stop> {
    for product in products {
        product.trial(&mut session.random).run_all(session, [Placement::Contiguous, Placement::Transposed])?;
    }
    Ok(())
}

/// Each of `a`, `b` and the output by rows or by columns.
fn transposes(session: &mut Session, dtype: DType) -> Result<(), Stop> {
    for set in 0..8 {
        let mut trial = Product::new(dtype, [19, 21, 35]).trial(&mut session.random);
        let mut names = Vec::new();
        for (at, operand) in trial.operands_mut().iter_mut().enumerate() {
            if set >> at & 1 == 1 {
                names.push(operand.transposed().name);
            }
        }
        match trial.run(session, Placement::Contiguous) {
            Err(failure) if set > 0 => Err(Requirement::Strides.blame(&format!("with {names:?} transposed"), failure)),
            outcome => outcome,
        }?;
    }
    Ok(())
}

/// The output starts as NaN, and so does a `c` that must not be read.
fn beta_zero(session: &mut Session, dtype: DType) -> Result<(), Stop> {
    let product = Product { alpha: 0.5, ..Product::new(dtype, [9, 7, 19]) }.adding(&[9, 19], 0.0);
    let c = Array::from_fn(dtype, &[9, 19], |_| f64::NAN);
    let trial = product.trial_of(&product.factors(&mut session.random, -1.0, 1.0), Some(c));
    trial.citing(Requirement::Written).run_all(session, [Placement::Contiguous, Placement::InPlace])
}

/// A NaN or an infinity reaches its row or column, even by way of a 0, and the padding of a tile adds none.
fn special_values(session: &mut Session, dtype: DType) -> Result<(), Stop> {
    let product = Product::new(dtype, [5, 7, 9]);
    let [mut a, mut b] = product.factors(&mut session.random, 0.5, 1.0);
    a.values[0] = f64::INFINITY;
    a.values[2 * 7 + 6] = f64::NAN;
    a.values[4 * 7 + 6] = 0.0;
    b.values[6 * 9 + 8] = f64::NEG_INFINITY;
    product.trial_of(&[a, b], None).run_all(session, [Placement::Contiguous, Placement::Transposed])
}

/// The sums pass the greatest f16, and the point at which a sum in 16 bits stops growing.
fn wide_accumulation(session: &mut Session, dtype: DType) -> Result<(), Stop> {
    let product = Product { alpha: 1.0 / 1024.0, ..Product::new(dtype, [3, 2051, 5]) };
    let trial = product.trial_of(&product.factors(&mut session.random, 6.0, 8.0), None);
    trial.citing(Requirement::Accumulation).run_all(session, [Placement::Contiguous])
}

/// Small whole numbers have an exact sum in f32, so only one result is right: the nearest, or the even one of two.
fn rounding(session: &mut Session, dtype: DType) -> Result<(), Stop> {
    let [rows, depth, columns] = [9, 7, 19];
    let [a, b, c] = [[rows, depth], [depth, columns], [rows, columns]]
        .map(|shape| Array::from_fn(dtype, &shape.map(|size| size as i64), |_| session.random.i32(-60..=60).into()));
    let plain = Product::new(dtype, [rows, depth, columns].map(|size| size as i64));
    for product in [plain.clone(), plain.adding(&c.shape, 1.0)] {
        let sums = (0..rows * columns).map(|at| {
            let term = |inner: usize| a.values[at / columns * depth + inner] * b.values[inner * columns + at % columns];
            Expected::exactly((0..depth).map(term).sum::<f64>() + product.beta * c.values[at])
        });
        let mut trial = product.trial_of(&[a.clone(), b.clone()], product.c_shape.as_ref().map(|_| c.clone()));
        trial.operands_mut().last_mut().expect("the output comes last").becomes(sums);
        trial.citing(Requirement::Accumulation).run(session, Placement::Contiguous)?;
    }
    Ok(())
}

/// `3 * a @ b - c`, which wraps. The library turns it into `map_reduce` and `map`.
fn integers(random: &mut Rng, dtype: DType) -> Trial {
    let [rows, depth, columns] = [5, 3, 7];
    let [a, b, c] = [[rows, depth], [depth, columns], [rows, columns]].map(|shape| ordinary(random, dtype, &shape));
    let element = element_of(dtype);
    let number = element.widened();
    let at = |array: &RawArray, position: [i64; 2]| {
        Known::load(element, array.bits[broadcast_offset(&position, &array.shape)])
    };
    let times = |first, second| combine(Combine::Product, number, first, second);
    let [alpha, beta] = [3, -1].map(|factor| Known::Integer(factor).cast(number.into()));
    let allowed = Vec::from_iter(each_position(&c.shape).map(|position| {
        let (row, column) = (position[0], position[1]);
        let mut terms = vec![times(beta, at(&c, [row, column]))];
        terms.extend((0..depth).map(|inner| times(alpha, times(at(&a, [row, inner]), at(&b, [inner, column])))));
        reduce(Combine::Sum, number, &terms).stored(element)
    }));
    let mut trial = Trial::new("matmul");
    for (name, array) in [("a", a), ("b", b), ("c", c)] {
        trial.raw_input(name, array);
    }
    trial.real("alpha", 3.0);
    trial.real("beta", -1.0);
    trial.output("output", dtype, &[rows, columns], allowed);
    trial
}
