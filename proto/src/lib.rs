//! The code generated from `tranche/v1/*.proto`.

pub use generated::*;

#[allow(clippy::pedantic, clippy::large_enum_variant)]
mod generated {
    tonic::include_proto!("tranche.v1");
}

/// The encoded `FileDescriptorSet`, comments included. The job file's reader is driven by it.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

impl DifferenceKind {
    pub fn word(self) -> String {
        self.as_str_name().trim_start_matches("DIFFERENCE_KIND_").to_lowercase()
    }
}

/// The largest message that either side accepts.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;
