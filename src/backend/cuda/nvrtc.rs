//! Compiles the kernels at run time, for the card that is present.

use std::ffi::CString;

use candle_core::cuda::cudarc::nvrtc::{result, sys};

use super::program::Program;
use crate::error::{Error, Result};

struct Compilation(sys::nvrtcProgram);

impl Drop for Compilation {
    fn drop(&mut self) {
        // SAFETY: `compile` created the program, and nothing else destroys it.
        unsafe { result::destroy_program(self.0) }.ok();
    }
}

/// Machine code, and the compiler's log. Unlike PTX, it loads under a driver that is older than NVRTC.
pub fn compile(program: &Program, capability: u32, more_options: &[&str]) -> Result<(Vec<u8>, String)> {
    let source = program.source(("hardware.cuh", include_str!("source/hardware.cuh")));
    let source = CString::new(source).map_err(Error::failure)?;
    let compilation = Compilation(result::create_program(&source, None).map_err(Error::failure)?);
    let options = [format!("--gpu-architecture=sm_{capability}"), format!("--fmad={}", !program.is_exact())];
    let options = [&[&options[0], &options[1], "--std=c++17"], more_options].concat();
    // SAFETY: the program is alive, and so is its source.
    let (compiled, log) =
        unsafe { (result::compile_program(compilation.0, &options), result::get_program_log(compilation.0)) };
    let log = String::from_utf8_lossy(bytemuck::cast_slice(&log.unwrap_or_default())).replace('\0', "");
    compiled.map_err(|cause| {
        Error::failure(format!("NVRTC cannot compile for sm_{capability}: {cause}\n{}", log.trim_end()))
            .with_hint("a V100 needs a build with CUDA 12, and the newest cards one with CUDA 12.8 or later")
    })?;
    let mut len = 0;
    // SAFETY: the program is compiled, and `len` is writable.
    unsafe { sys::nvrtcGetCUBINSize(compilation.0, &mut len) }.result().map_err(Error::failure)?;
    let mut code = vec![0u8; len];
    // SAFETY: `code` has the size that NVRTC asked for.
    unsafe { sys::nvrtcGetCUBIN(compilation.0, code.as_mut_ptr().cast()) }
        .result()
        .map_err(Error::failure)?;
    Ok((code, log))
}

pub fn version() -> Option<String> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both are writable.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result().ok()?;
    Some(format!("{major}.{minor}"))
}

#[cfg(test)]
mod tests {
    use candle_core::DType;
    use rayon::prelude::*;

    use super::super::attention::Tiling;
    use super::super::program::File;
    use super::*;

    #[test]
    fn every_kernel_compiles_for_every_generation_with_no_warning() {
        let mut work = Vec::new();
        for (capability, shared_kib) in [(75, 64), (80, 163), (86, 99), (89, 99), (90, 227), (120, 99)] {
            let narrow = if capability >= 80 { DType::BF16 } else { DType::F16 };
            // Turing's and Hopper's code differ the most, so those two also get the rarer variants.
            let thorough = [75, 90].contains(&capability);
            for dtype in
                [DType::F32, DType::F16, DType::BF16].into_iter().filter(|one| thorough || *one == narrow)
            {
                let mut files = vec![File::Softmax, File::AdamW];
                files.extend([1, 8].map(|width| [File::Rowwise { width }, File::Weights { width }]).concat());
                let mut heads = vec![(64, false), (128, false), (5, true)];
                heads.extend([(96, true), (256, true)].into_iter().filter(|_| thorough && dtype == narrow));
                let tiling = |(dim, extras)| Tiling::choose(dim, extras, dtype, shared_kib << 10).unwrap();
                files.extend(heads.into_iter().map(tiling).map(File::Attention));
                work.extend(
                    files.into_iter().map(|file| (Program { file, dtype }, capability, dtype == narrow)),
                );
            }
        }
        work.into_par_iter().for_each(|(program, capability, is_default)| {
            let (code, log) = compile(&program, capability, &["--ptxas-options=-v"])
                .unwrap_or_else(|error| panic!("{error}"));
            assert!(code.starts_with(b"\x7fELF") && !log.contains("warning"), "{program:?}: {log}");
            let usage = log.lines().filter(|line| line.contains("registers") || line.contains("spill"));
            if is_default && matches!(program.file, File::Attention(_)) {
                println!("sm_{capability} {program:?}\n{}", usage.collect::<Vec<_>>().join("\n"));
            }
        });
    }
}
