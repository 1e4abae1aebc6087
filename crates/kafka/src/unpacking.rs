//! Limits how much one fetch may decompress, so that a topic cannot exhaust a reader's memory.
//!
//! librdkafka limits a fetch by its compressed size, and decompresses all of it before handing any
//! over. One megabyte of zstd can be gigabytes, and no setting bounds that. But when a record batch
//! fails to decompress, librdkafka hands over the batches before it and fetches again from there.
//! So the linker routes its decompression calls through this module, where they fail once the limit
//! is reached. That defers the remaining batches to the next fetch. Snappy needs no limit, since it
//! cannot expand by much more than twenty times.
//!
//! A program that reads users' topics has `link.rs` as its build script, and calls
//! [`limit_unpacking!`](crate::limit_unpacking).

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};

use rdkafka::error::RDKafkaErrorCode;

/// The limit for one fetch. The record batch that crosses it is still decompressed, so every fetch
/// yields at least one.
const FETCH_BYTES: usize = 32 << 20;

/// The error code for a deferred record batch. After this code librdkafka fetches again at once, if
/// the partition has had any records.
#[doc(hidden)]
pub const DEFERRED: i32 = rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR__UNDERFLOW as i32;

thread_local! {
    /// The bytes decompressed since this thread's last fetch. librdkafka has one thread per broker.
    static UNPACKED: Cell<usize> = const { Cell::new(0) };
}

/// Counts the deferred gzip batches. The gzip wrapper cannot choose its error code, so this is how
/// its errors are told from real corruption.
static GZIP_DEFERRED: AtomicUsize = AtomicUsize::new(0);

#[doc(hidden)]
pub fn begin_fetch() {
    UNPACKED.set(0);
}

#[doc(hidden)]
pub fn has_room() -> bool {
    UNPACKED.get() < FETCH_BYTES
}

#[doc(hidden)]
pub fn count(bytes: usize) {
    UNPACKED.set(UNPACKED.get().saturating_add(bytes));
}

#[doc(hidden)]
pub fn defer_gzip() {
    GZIP_DEFERRED.fetch_add(1, Ordering::Relaxed);
}

/// Whether a reader's error only means that a record batch was deferred to the next fetch. A batch
/// that is really damaged fails on every fetch, so it cannot stay hidden.
pub(crate) fn is_deferred(code: RDKafkaErrorCode) -> bool {
    let take_one =
        || GZIP_DEFERRED.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| n.checked_sub(1));
    code == RDKafkaErrorCode::Underflow
        || (code == RDKafkaErrorCode::BadCompression && take_one().is_ok())
}

/// Defines the wrappers that `link.rs` substitutes for librdkafka's functions. They must be defined
/// in the program itself, because the `__real_` names exist only where that build script has run.
#[macro_export]
macro_rules! limit_unpacking {
    () => {
        #[cfg(target_os = "linux")]
        #[allow(unsafe_code)]
        mod limit_unpacking {
            use std::ffi::{c_int, c_void};

            use $crate::unpacking::{DEFERRED, begin_fetch, count, defer_gzip, has_room};

            type Pointer = *mut c_void;

            // As in librdkafka's rdkafka_fetcher.h, rdkafka_zstd.h, rdkafka_lz4.h and rdgz.h.
            unsafe extern "C" {
                fn __real_rd_kafka_broker_fetch_toppars(broker: Pointer, now: i64) -> c_int;
                fn __real_rd_kafka_zstd_decompress(
                    broker: Pointer,
                    packed: Pointer,
                    bytes: usize,
                    out: Pointer,
                    size: *mut usize,
                ) -> c_int;
                fn __real_rd_kafka_lz4_decompress(
                    broker: Pointer,
                    checksum: c_int,
                    offset: i64,
                    packed: Pointer,
                    bytes: usize,
                    out: Pointer,
                    size: *mut usize,
                ) -> c_int;
                fn __real_rd_gz_decompress(
                    packed: Pointer,
                    bytes: c_int,
                    size: *mut u64,
                ) -> Pointer;
            }

            /// # Safety
            /// `unpack` must set `size` if it gives 0.
            unsafe fn within_limit(size: *mut usize, unpack: impl FnOnce() -> c_int) -> c_int {
                let error = if has_room() { unpack() } else { DEFERRED };
                if error == 0 {
                    // SAFETY: promised by the caller.
                    count(unsafe { *size });
                }
                error
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn __wrap_rd_kafka_broker_fetch_toppars(
                broker: Pointer,
                now: i64,
            ) -> c_int {
                begin_fetch();
                // SAFETY: the arguments are librdkafka's own.
                unsafe { __real_rd_kafka_broker_fetch_toppars(broker, now) }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn __wrap_rd_kafka_zstd_decompress(
                broker: Pointer,
                packed: Pointer,
                bytes: usize,
                out: Pointer,
                size: *mut usize,
            ) -> c_int {
                // SAFETY: the arguments are librdkafka's own.
                unsafe {
                    within_limit(size, || {
                        __real_rd_kafka_zstd_decompress(broker, packed, bytes, out, size)
                    })
                }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn __wrap_rd_kafka_lz4_decompress(
                broker: Pointer,
                checksum: c_int,
                offset: i64,
                packed: Pointer,
                bytes: usize,
                out: Pointer,
                size: *mut usize,
            ) -> c_int {
                // SAFETY: the arguments are librdkafka's own.
                unsafe {
                    within_limit(size, || {
                        __real_rd_kafka_lz4_decompress(
                            broker, checksum, offset, packed, bytes, out, size,
                        )
                    })
                }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn __wrap_rd_gz_decompress(
                packed: Pointer,
                bytes: c_int,
                size: *mut u64,
            ) -> Pointer {
                if !has_room() {
                    defer_gzip();
                    return std::ptr::null_mut();
                }
                // SAFETY: the arguments are librdkafka's own, and it starts `size` at 0.
                unsafe {
                    let unpacked = __real_rd_gz_decompress(packed, bytes, size);
                    count(*size as usize);
                    unpacked
                }
            }
        }
    };
}
