//! Passes on a rank's output with its number in front of each line.

use std::io::{BufRead, BufReader, Read, Write};
use std::thread::JoinHandle;

/// A longer line is broken, so that output with no newline takes bounded memory.
const MAX_LINE_BYTES: u64 = 1 << 20;

pub fn label(rank: u32, from: impl Read + Send + 'static, mut to: impl Write + Send + 'static) -> JoinHandle<()> {
    std::thread::spawn(move || {
        let mut from = BufReader::new(from);
        loop {
            let mut line = format!("[{rank}] ").into_bytes();
            if !matches!(from.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line), Ok(1..)) {
                return;
            }
            if !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            // Closing the pipe tells the rank that its reader has gone, as it would learn without us.
            if to.write_all(&line).is_err() {
                return;
            }
        }
    })
}
