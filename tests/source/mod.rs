//! A program's source means what its instructions do, in a dialect other than OpenCL.

use crate::support::{built, compile, run};
use std::process::Command;

#[test]
#[ignore = "compiles a hundred programs"]
fn source_compiled_as_plain_c_passes_the_checks_of_map() {
    let adapter = compile("tests/source/compiled.c", "compiled.so", &["-shared", "-fPIC"]);
    let layouts = "-*sliced,-*/transposed,-*/flipped,-*/queued,-*misaligned,-*/exact_fit,-*/padded";
    let cases = format!("map,{layouts},-*/millions,-*/threads");
    run(Command::new(built("opdock")).arg("check").arg(adapter).args(["--case", &cases, "--require-native", "map"]));
}
