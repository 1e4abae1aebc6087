//! The build script of each program that reads users' topics.
//!
//! It has the linker route librdkafka's fetch and decompression calls through the wrappers in
//! `src/unpacking.rs`, which limit how much one fetch may decompress.

const WRAPPED: [&str; 4] = [
    "rd_kafka_broker_fetch_toppars",
    "rd_kafka_zstd_decompress",
    "rd_kafka_lz4_decompress",
    "rd_gz_decompress",
];

fn main() {
    println!("cargo::rerun-if-env-changed=CARGO_CFG_TARGET_OS");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        for function in WRAPPED {
            println!("cargo::rustc-link-arg-bins=-Wl,--wrap={function}");
        }
    }
}
