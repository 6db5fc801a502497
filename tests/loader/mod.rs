//! Which files the loader takes, and what it says about those it does not.

use crate::support::{handles_adapter, link, root, run, valgrind};
use std::process::Command;

#[test]
fn a_bad_adapter_is_named_and_leaves_nothing() {
    let broken = |name: &str, define: &str| handles_adapter(&format!("{name}.so"), &["-DNAME=\"bad\"", define]);
    let good = handles_adapter("good.so", &[]);
    let too_new = handles_adapter("too_new.so", &["-DNAME=\"bad\"", "-DMINOR=99", "-DIGNORES_A_REFUSAL"]);
    let cases = [
        (root().join("missing.so"), "OPDOCK_NOT_FOUND", "No such file"),
        (root().join("include"), "OPDOCK_LOAD_FAILED", "not a regular file"),
        (root().join("Cargo.toml"), "OPDOCK_LOAD_FAILED", "invalid ELF header"),
        (broken("misnamed", "-DMISNAMED_ENTRY"), "OPDOCK_LOAD_FAILED", "does not export opdock_adapter_init"),
        (broken("unresolved", "-DUNRESOLVED_SYMBOL"), "OPDOCK_LOAD_FAILED", "undefined symbol: vendor_driver_start"),
        (broken("newer", "-DMAJOR=2"), "OPDOCK_VERSION_MISMATCH", "built for ABI version 2.1, but this library has 1."),
        (broken("undeclared", "-DUNDECLARED"), "OPDOCK_INVALID_ARGUMENT", "must call adapter_declare first"),
        (broken("half_way", "-DFAILS_HALF_WAY"), "OPDOCK_DEVICE_ERROR", "the firmware is too old"),
        (broken("ignoring", "-DIGNORES_A_REFUSAL"), "OPDOCK_INVALID_ARGUMENT", "device_register: 'copy' is NULL"),
        (too_new, "OPDOCK_INVALID_ARGUMENT", "built for ABI version 1.99, and this library has only 1."),
        (truncated(&good), "OPDOCK_LOAD_FAILED", "cut short"),
        (good.clone(), "OPDOCK_OK", ""),
        (good, "OPDOCK_OK", ""),
        (handles_adapter("twin.so", &[]), "OPDOCK_ALREADY_EXISTS", "\"handles\" is loaded already"),
    ];
    let report = run(valgrind(&link("tests/loader/load.c", "load", &[])).args(cases.iter().map(|case| &case.0)));
    for ((path, status, cause), line) in cases.iter().zip(report.lines()) {
        let names_file = *status == "OPDOCK_OK" || line.contains(path.to_str().unwrap());
        assert!(line.starts_with(status) && line.contains(cause) && names_file, "{path:?}: {line}");
    }
    assert!(report.contains("skipped half_way: the firmware is too old"), "{report}");
    assert!(report.contains("device handles:0\n") && !report.contains("device handles:1"), "{report}");
    assert!(!report.contains("device bad") && !report.contains("half::way"), "{report}");
}

/// As an interrupted copy leaves it.
fn truncated(adapter: &std::path::Path) -> std::path::PathBuf {
    let path = adapter.with_file_name("truncated.so");
    std::fs::write(&path, &std::fs::read(adapter).unwrap()[..5000]).unwrap();
    path
}

#[test]
fn the_search_path_is_used_but_never_the_working_directory() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(handles_adapter("searched.so", &[]), folder.path().join("libopdock_handles.so")).unwrap();
    std::fs::write(folder.path().join("libopdock_broken.so"), "not a library").unwrap();
    let program = link("tests/loader/load.c", "search", &[]);
    let search = |path: &str| run(Command::new(&program).current_dir(&folder).env("OPDOCK_ADAPTER_PATH", path));

    let report = search(folder.path().to_str().unwrap());
    assert!(report.contains("skipped broken") && report.contains("device handles:0"), "{report}");
    assert!(report.contains("device sim:0"), "the installed folder is searched too: {report}");
    assert!(!search("::").contains("handles"));
    let report = search(".:libopdock_handles.so");
    assert!(report.contains("must be absolute") && !report.contains("device handles"), "{report}");
}

#[test]
fn nothing_hangs_on_an_adapter_that_is_loading() {
    let adapter = handles_adapter("logging.so", &["-DLOGS"]);
    run(Command::new(link("tests/loader/loading.c", "loading", &[]))
        .arg(&adapter)
        .env("OPDOCK_ADAPTER_PATH", &adapter));
}

#[test]
fn an_adapter_cut_at_any_length_does_not_crash_the_loader() {
    let (whole, folder) = (std::fs::read(handles_adapter("whole.so", &["-s"])).unwrap(), tempfile::tempdir().unwrap());
    let cut = |length: usize| {
        let path = folder.path().join(format!("{length}.so"));
        std::fs::write(&path, &whole[..length]).unwrap();
        path
    };
    let files: Vec<_> = (0..whole.len() / 2).step_by(29).map(cut).collect();
    let report = run(Command::new(link("tests/loader/load.c", "load", &[])).args(&files));
    assert_eq!(report.matches("OPDOCK_LOAD_FAILED").count(), files.len());
}
