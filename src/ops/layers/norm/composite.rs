//! The three norms are one computation on arrays that are broadcast to the data's shape.

use crate::ops::layers::rows::row_tiles;
use crate::ops::layers::scratch::{product, wide};
use opdock_sdk::compose::{Array, Buffer, Combine, Dims, Pass, Tile, fill};
use opdock_sdk::program::Expr;
use opdock_sdk::{Call, Result};

/// Every array has all of the data's dimensions. Statistics have a size of 1 in those from `first_normalized` on.
#[derive(Clone)]
pub struct Norm<'a> {
    pub call: &'a Call,
    pub first_normalized: usize,
    pub input: Array<'a>,
    pub weight: Option<Array<'a>>,
    /// `None` for RMS norm.
    pub mean: Option<Array<'a>>,
    pub invstd: Array<'a>,
}

impl<'a> Norm<'a> {
    fn dims(&self) -> Dims<usize> {
        (self.first_normalized..self.input.ndim()).collect()
    }

    fn width(&self) -> f64 {
        product(self.input.shape()[self.first_normalized..].iter().copied()) as f64
    }

    fn part(&self, tile: &Tile) -> Self {
        let [weight, mean] = [&self.weight, &self.mean].map(|array| array.as_ref().map(|array| tile.of(array)));
        Self { input: tile.of(&self.input), invstd: tile.of(&self.invstd), weight, mean, ..*self }
    }

    fn centred<'p>(&self, pass: &'p Pass<'a>) -> Expr<'p> {
        let input = pass.load(&self.input);
        self.mean.as_ref().map_or(input, |mean| input - pass.load(mean))
    }

    fn weighted<'p>(&self, pass: &'p Pass<'a>, value: Expr<'p>) -> Expr<'p> {
        self.weight.as_ref().map_or(value, |weight| value * pass.load(weight).cast(value.number()))
    }

    pub fn forward(&self, bias: Option<&Array<'a>>, eps: f64, output: &Array<'a>) -> Result {
        if self.input.is_empty() {
            return self.mean.iter().chain([&self.invstd]).try_for_each(|statistic| fill(self.call, statistic, 0.0));
        }
        let mut buffer = Buffer::new(self.call, wide(&self.input));
        for tile in row_tiles(self.call, &self.input, &self.dims(), 1)? {
            self.part(&tile).measure(eps, &mut buffer)?;
        }
        let pass = Pass::new(self.call);
        let value = self.weighted(&pass, self.centred(&pass) * pass.load(&self.invstd));
        pass.store(output, bias.map_or(value, |bias| value + pass.load(bias).cast(value.number())));
        pass.map()
    }

    /// Takes the variance around a first estimate of the mean, and then corrects both by that estimate's error.
    fn measure(&self, eps: f64, buffer: &mut Buffer<'a>) -> Result {
        let (number, dims) = (self.input.number(), self.dims());
        let mut errors = None;
        if let Some(mean) = &self.mean {
            let pass = Pass::new(self.call);
            pass.store(mean, pass.load(&self.input) * pass.real(number, 1.0 / self.width()));
            pass.reduce(Combine::Sum, &dims)?;
            errors = Some(buffer.take(mean.shape())?);
        }

        let pass = Pass::new(self.call);
        let distance = self.centred(&pass);
        pass.store(&self.invstd, distance * distance);
        if let Some(errors) = &errors {
            pass.store(errors, distance);
        }
        pass.reduce(Combine::Sum, &dims)?;

        let pass = Pass::new(self.call);
        let width = pass.real(number, self.width());
        let mut variance = pass.load(&self.invstd) / width;
        if let (Some(mean), Some(errors)) = (&self.mean, &errors) {
            let error = pass.load(errors) / width;
            pass.store(mean, pass.load(mean) + error);
            variance = (variance - error * error).maximum(0.0);
        }
        pass.store(&self.invstd, 1.0 / (variance + pass.real(number, eps)).sqrt());
        pass.map()
    }

    pub fn input_gradient(&self, grad_output: &Array<'a>, grad_input: &Array<'a>) -> Result {
        if self.input.is_empty() {
            return Ok(());
        }
        let mut buffer = Buffer::new(self.call, wide(&self.input));
        for tile in row_tiles(self.call, &self.input, &self.dims(), 2)? {
            let sums = buffer.take(&[2, product(tile.shape.iter().copied())])?;
            let sums = [0, 1].map(|row| sums.select(0, row).view(&tile.shape).expect("a row is dense"));
            self.part(&tile).input_gradient_of_tile(&tile.of(grad_output), &tile.of(grad_input), &sums)?;
        }
        Ok(())
    }

    fn input_gradient_of_tile(&self, grad_output: &Array<'a>, grad_input: &Array<'a>, sums: &[Array<'a>; 2]) -> Result {
        let [along_normalized, along_ones] = sums;
        let pass = Pass::new(self.call);
        let gradient = self.weighted(&pass, pass.load(grad_output));
        pass.store(along_normalized, gradient * (self.centred(&pass) * pass.load(&self.invstd)));
        if self.mean.is_some() {
            pass.store(along_ones, gradient);
        }
        pass.reduce(Combine::Sum, &self.dims())?;

        // The gradient loses its parts along the directions that normalizing removes.
        let pass = Pass::new(self.call);
        let invstd = pass.load(&self.invstd);
        let mut removed = self.centred(&pass) * invstd * pass.load(along_normalized);
        if self.mean.is_some() {
            removed = removed + pass.load(along_ones);
        }
        let removed = removed * pass.real(removed.number(), 1.0 / self.width());
        pass.store(grad_input, (self.weighted(&pass, pass.load(grad_output)) - removed) * invstd);
        pass.map()
    }

    pub fn parameter_gradients(
        &self,
        grad_output: &Array<'a>,
        weight: Option<Array<'a>>,
        bias: Option<Array<'a>>,
    ) -> Result {
        let Some(either) = weight.as_ref().or(bias.as_ref()) else { return Ok(()) };
        let pass = Pass::new(self.call);
        let gradient = pass.load(grad_output);
        if let Some(weight) = &weight {
            pass.store(weight, gradient * (self.centred(&pass) * pass.load(&self.invstd)));
        }
        if let Some(bias) = &bias {
            pass.store(bias, gradient);
        }
        pass.reduce(Combine::Sum, &Dims::from_iter((0..either.ndim()).filter(|&dim| either.size(dim) == 1)))
    }
}
