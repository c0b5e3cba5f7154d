//! One GPU, with the programs that have been compiled for it and the tables that have been sent to it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use candle_core::{DType, WithDType};
use rayon::prelude::*;

use super::driver::{Allocation, Argument, Driver, Geometry, Module};
use super::pinned::Pool;
use super::program::Program;
use crate::backend::accelerator::Staging;
use crate::backend::buffer::Buffer;
use crate::error::Result;

/// The outcome of compiling a program. A failure is kept too, so that it is not compiled again at each launch.
type Compiled = OnceLock<Result<Arc<dyn Module>>>;

pub struct Gpu {
    pub driver: Arc<dyn Driver>,
    pub pinned: Pool,
    modules: Mutex<HashMap<Program, Arc<Compiled>>>,
    /// The tables of the number formats, by a hash of their contents.
    constants: Mutex<HashMap<u128, Buffer>>,
}

impl Gpu {
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        let pinned = Pool::new(driver.clone());
        Self { driver, pinned, modules: Mutex::default(), constants: Mutex::default() }
    }

    /// A buffer with any contents. It is outside the device's account, so it should be small or short-lived.
    pub fn buffer(&self, shape: [usize; 2], dtype: DType) -> Result<Buffer> {
        Allocation::buffer(&self.driver, shape, dtype)
    }

    /// Queues a copy of `values` to a new buffer of one row.
    pub fn table<T: WithDType + bytemuck::Pod>(&self, values: &[T]) -> Result<Buffer> {
        let buffer = self.buffer([1, values.len()], T::DTYPE)?;
        let mut pinned = self.pinned.take(buffer.bytes())?;
        pinned.bytes()?.copy_from_slice(bytemuck::cast_slice(values));
        pinned.send(0, &buffer)?;
        Ok(buffer)
    }

    /// A table that is sent only once.
    pub fn constant<T: WithDType + bytemuck::Pod>(&self, values: &[T]) -> Result<Buffer> {
        let key = xxhash_rust::xxh3::xxh3_128(bytemuck::cast_slice(values));
        let mut constants = self.constants.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(buffer) = constants.get(&key) {
            return Ok(buffer.clone());
        }
        let buffer = self.table(values)?;
        constants.insert(key, buffer.clone());
        Ok(buffer)
    }

    fn module(&self, program: Program) -> Result<Arc<dyn Module>> {
        // The map is not locked while a program compiles, so that others can compile beside it.
        let compiled =
            self.modules.lock().unwrap_or_else(PoisonError::into_inner).entry(program).or_default().clone();
        compiled.get_or_init(|| self.driver.load(&program).map(Arc::from)).clone()
    }

    /// Compiles the programs in parallel. It fails only if all of them fail: a single faulty program is reported
    /// by the check of its kernels.
    pub fn compile(&self, programs: &[Program]) -> Result<()> {
        let outcomes: Vec<_> =
            programs.par_iter().with_max_len(1).map(|program| self.module(*program)).collect();
        if outcomes.iter().any(Result::is_ok) {
            return Ok(());
        }
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    pub fn launch(
        &self,
        program: Program,
        kernel: &str,
        geometry: Geometry,
        arguments: &[Argument],
    ) -> Result<()> {
        if geometry.grid.contains(&0) {
            return Ok(());
        }
        let launched = self.module(program)?.launch(kernel, geometry, arguments);
        launched.map_err(|error| error.at(format!("the kernel `{kernel}`")))
    }
}
