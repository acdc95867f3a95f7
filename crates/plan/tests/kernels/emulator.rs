//! Runs AArch64 kernels under qemu-user, as the runtime's own loader links them.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Once;

use tilery_base::abi::CallLayout;
use tilery_runtime::{Buffer, Image, program};

const DRIVER_SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kernels/emulator.c");
const DRIVER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/aarch64-driver");

pub struct EmulatedKernel {
    image: Image,
    check_messages: Vec<String>,
}

impl EmulatedKernel {
    pub fn load(kernel: program::Kernel) -> EmulatedKernel {
        static BUILD_DRIVER: Once = Once::new();
        BUILD_DRIVER.call_once(|| {
            run_command(
                "aarch64-linux-gnu-gcc",
                &["-O1", "-Wall", "-Werror", "-static", DRIVER_SOURCE, "-o", DRIVER],
                &[],
            );
        });
        EmulatedKernel { image: Image::link([&kernel.object[..]]).unwrap(), check_messages: kernel.check_messages }
    }

    pub fn call(&self, buffers: &mut [Buffer], sizes: &[i64], layout: &CallLayout) -> Result<(), String> {
        let encode_integer = |value: usize| (value as u64).to_le_bytes().to_vec();
        let encode_with_length = |bytes: &[u8]| [&encode_integer(bytes.len()), bytes].concat();
        let mut request = vec![
            encode_integer(self.image.entry_offsets[0]),
            encode_with_length(&self.image.bytes),
            encode_integer(layout.workspace_bytes),
            encode_integer(layout.scratch_bytes),
            encode_with_length(&sizes.iter().flat_map(|size| size.to_le_bytes()).collect::<Vec<u8>>()),
            encode_integer(buffers.len()),
        ];
        request.extend(buffers.iter().map(|buffer| encode_with_length(get_buffer_bytes(buffer))));

        let reply = run_command("qemu-aarch64", &[DRIVER], &request.concat());
        let (status, mut rest) = reply.split_first_chunk().unwrap();
        for buffer in buffers {
            let after = rest.split_off(..get_buffer_bytes(buffer).len()).unwrap();
            match buffer {
                Buffer::Read(before) => assert!(*before == after, "the kernel wrote to an input"),
                Buffer::Write(bytes) => bytes.copy_from_slice(after),
                Buffer::Device { .. } => unreachable!("a device buffer has no host bytes"),
            }
        }
        match u32::from_le_bytes(*status).checked_sub(1) {
            None => Ok(()),
            Some(check_index) => Err(self.check_messages[check_index as usize].clone()),
        }
    }
}

fn get_buffer_bytes<'a>(buffer: &'a Buffer) -> &'a [u8] {
    match buffer {
        Buffer::Read(bytes) => bytes,
        Buffer::Write(bytes) => bytes,
        Buffer::Device { .. } => panic!("the emulator has no GPU"),
    }
}

/// The output of a program that reads all of its input first.
fn run_command(program: &str, arguments: &[&str], input: &[u8]) -> Vec<u8> {
    let child = Command::new(program).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut child = child.unwrap_or_else(|cause| panic!("cannot run {program}: {cause}; scripts/setup installs it"));
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{program} ended with {}", output.status);
    output.stdout
}
