fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // `nodelete`: adapters and worker threads keep pointers into the library, so `dlclose` must not unmap it.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libopdock.so.1,-Bsymbolic,-z,nodelete");
}
