//! A second back end, with memory and a single kernel, to show that the trait asks for no more.

use std::sync::{Arc, Mutex};

use candle_core::Device::Cpu;

use super::*;
use crate::backend::calls::{CopyBuffer, Rotate};
use crate::backend::{Accelerator, Buffer, GpuInfo, Operation, Staging, portable};

struct Minimal(GpuInfo);

fn with_bytes<R>(buffer: &Buffer, work: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
    let mut bytes = buffer.memory::<Mutex<Vec<u8>>>()?.lock().unwrap();
    Ok(work(&mut bytes[buffer.offset_bytes()..][..buffer.bytes()]))
}

struct Words(Vec<u32>, usize);

impl Staging for Words {
    fn bytes(&mut self) -> Result<&mut [u8]> {
        Ok(&mut bytemuck::cast_slice_mut(&mut self.0)[..self.1])
    }

    fn send(&mut self, offset: usize, to: &Buffer) -> Result<()> {
        let own = &self.bytes()?[offset..][..to.bytes()];
        with_bytes(to, |bytes| bytes.copy_from_slice(own))
    }

    fn fetch(&mut self, from: &Buffer, offset: usize) -> Result<()> {
        let own = &mut self.bytes()?[offset..][..from.bytes()];
        with_bytes(from, |bytes| own.copy_from_slice(bytes))
    }

    fn is_busy(&self) -> bool {
        false
    }
}

impl Accelerator for Minimal {
    fn info(&self) -> &GpuInfo {
        &self.0
    }

    fn allocate(&self, shape: [usize; 2], dtype: DType) -> Result<Buffer> {
        Ok(Buffer::new(Mutex::new(vec![0xffu8; shape[0] * shape[1] * dtype.size_in_bytes()]), shape, dtype))
    }

    fn clear(&self, buffer: &Buffer) -> Result<()> {
        with_bytes(buffer, |bytes| bytes.fill(0))
    }

    fn copy(&self, CopyBuffer { to, from }: CopyBuffer) -> Result<()> {
        let contents = with_bytes(from, |bytes| bytes.to_vec())?;
        with_bytes(to, |bytes| bytes.copy_from_slice(&contents))
    }

    fn stage(&self, bytes: usize) -> Result<Box<dyn Staging>> {
        Ok(Box::new(Words(vec![0; bytes.div_ceil(4)], bytes)))
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn has_kernels_for(&self, operation: Operation) -> bool {
        operation == Operation::Rope
    }

    fn rotate(&self, call: Rotate) -> Result<()> {
        let gpu: &dyn Accelerator = self;
        let [x, cos, sin] = [call.x, call.cos, call.sin].map(|buffer| gpu.download(buffer).unwrap());
        gpu.upload(&portable::rotate([&x, &cos, &sin], call.head_dim, call.direction)?, call.out)
    }
}

fn minimal() -> Device {
    let info = GpuInfo {
        name: "a minimal GPU".to_owned(),
        uuid: String::new(),
        backend: "minimal",
        architecture: String::new(),
        has_bf16: false,
        total_bytes: 0,
        free_bytes: 0,
        libraries: Vec::new(),
    };
    Device::gpu("minimal:0".to_owned(), Arc::new(Minimal(info)), true, DType::F32).unwrap()
}

#[test]
fn what_a_back_end_lacks_goes_through_the_host_and_is_reported() -> Result<()> {
    let device = &minimal();
    for finding in check::run(device, Scope::Quick { head_dim: 16 })? {
        assert!(finding.passed, "{}: {finding}", finding.operation);
        assert_eq!(finding.through_host, finding.operation != Operation::Rope);
    }
    let tables = RopeTables { cos: random(device, 1, [2, 2])?, sin: random(device, 2, [2, 2])?, head_dim: 4 };
    let x = Tape::run(random(device, 3, [2, 4])?, |tape, x| Ok(rotate(tape, x, &tables)?.into()))?;
    assert_eq!(device.ran_through_host(), []);
    rows::add(&x, &x)?;
    assert_eq!(device.ran_through_host(), [Operation::Rows]);
    Ok(())
}

#[test]
fn a_tensor_larger_than_the_staging_memory_arrives_whole() -> Result<()> {
    let len = (4 << 20) + 3;
    let ramp = Tensor::arange(0u32, len as u32, &Cpu)?.to_dtype(DType::F32)?.reshape((1, len))?;
    let value = Value::zeros(&minimal(), [1, len])?;
    value.assign(&ramp)?;
    assert!(value.to_vec()? == ramp.flatten_all()?.to_vec1::<f32>()?);
    Ok(())
}
