//! A typical call of an operator for `opdock bench`, and the bytes that it must move.

use crate::client::{Context, DType, Group, Member, Result, Tensor, Value};

type Build = Box<dyn Fn(&Setup) -> Result<Work>>;

/// A case of `opdock bench`.
pub struct Workload {
    /// Such as `batch_norm_stats/f32/contiguous`. It starts with the operator.
    pub name: String,
    pub needs_group: bool,
    pub build: Build,
}

/// What a workload is built for.
pub struct Setup {
    pub context: Context,
    /// Of the main tensor.
    pub bytes: i64,
    pub member: Member,
    pub group: Option<Group>,
}

/// The arguments of the call.
pub struct Work {
    pub values: Vec<(String, Value)>,
    /// That the call must read and write, each counted once.
    pub bytes: usize,
    /// Its floating-point operations, if they and not the bytes bound its time. A multiply-add counts as two.
    pub operations: Option<u64>,
    /// Its size, for people.
    pub description: String,
}

impl Setup {
    /// Starts a call, whose only argument so far is the group, if there is one.
    pub fn work(&self, description: String) -> Work {
        let values = self.group.iter().map(|group| ("group".into(), Value::Group(group.clone())));
        Work { values: values.collect(), bytes: 0, operations: None, description }
    }

    /// A tensor of values from 0.5 to 1.5, which suit any float argument.
    pub fn floats(&self, dtype: DType, shape: &[i64]) -> Result<Tensor> {
        let mut random = fastrand::Rng::with_seed(0);
        Tensor::of_values(&self.context, dtype, shape, &[(); 1021].map(|()| 0.5 + random.f64()))
    }

    pub fn integers(&self, values: &[i64]) -> Result<Tensor> {
        Tensor::of_integers(&self.context, values)
    }
}

impl Work {
    /// Adds an argument whose bytes the caller counts, if it has any.
    pub fn value(&mut self, name: &str, value: Value) {
        self.values.push((name.into(), value));
    }

    /// Adds an argument that is read or written whole.
    pub fn tensor(&mut self, name: &str, tensor: Tensor) {
        self.count_bytes(&tensor);
        self.value(name, Value::Tensor(tensor));
    }

    /// Adds a list of tensors that are read or written whole.
    pub fn tensors(&mut self, name: &str, tensors: Vec<Tensor>) {
        tensors.iter().for_each(|tensor| self.count_bytes(tensor));
        self.value(name, Value::Tensors(tensors));
    }

    fn count_bytes(&mut self, tensor: &Tensor) {
        self.bytes += tensor.layout().extent().map_or(0, |extent| extent.len());
    }
}
