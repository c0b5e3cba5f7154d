//! Memory for the optimizer's state.

use std::io::{self, Read};
use std::path::Path;

use memmap2::MmapMut;

use crate::error::{Error, Result};

/// Words that start as zero.
pub enum PagedState {
    Resident(Vec<f32>),
    /// PagedState of a file, which the system can write out and evict when memory is short, even without swap.
    Evictable(MmapMut),
}

impl PagedState {
    pub fn resident(words: usize) -> Self {
        Self::Resident(vec![0.0; words])
    }

    /// The file has no name, and so goes with the process. It lies in `folder` because the system's
    /// temporary folder is often memory itself.
    #[allow(unsafe_code)]
    pub fn evictable(words: usize, folder: &Path) -> Result<Self> {
        let map = || {
            let mut file = tempfile::tempfile_in(folder)?;
            // Real zeros claim the space now: a full disk under a sparse file would kill the process later.
            io::copy(&mut io::repeat(0).take((words * size_of::<f32>()) as u64), &mut file)?;
            // SAFETY: no other process can open a file that has no name, and we only use the map.
            unsafe { MmapMut::map_mut(&file) }
        };
        map().map(Self::Evictable).map_err(|cause| Error::unwritable(folder, cause))
    }

    pub fn words(&mut self) -> &mut [f32] {
        match self {
            Self::Resident(words) => words,
            Self::Evictable(map) => bytemuck::cast_slice_mut(map),
        }
    }
}
