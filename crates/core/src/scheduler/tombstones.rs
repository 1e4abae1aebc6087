//! A tombstone has no value in which to name its tenant. It takes that of its key's previous
//! unfinished message.

use super::key_order::KeyOrder;
use super::message_table::{MessageHandle, MessageTable};
use super::partitions::PartitionHandle;
use super::tenants::{TenantHandle, UNNAMED};

/// For a message that has just been staged. One that was set aside has its tenant in the index.
#[inline]
pub(super) fn give_tenant(table: &mut MessageTable, keys: &KeyOrder, message: MessageHandle) {
    if table.has_tenant_of_key(message) {
        let (partition, entry) = (table.batch(message.batch).partition, table.entry(message));
        let known = table.partitions[partition].index.tenant(entry.offset);
        let tenant = known.unwrap_or_else(|| tenant_of_key(table, keys, (partition, entry.key)));
        table.set_tenant(message, tenant);
    }
}

/// The tenant of the last unfinished message with this hash of a key.
pub(super) fn tenant_of_key(
    table: &MessageTable,
    keys: &KeyOrder,
    (partition, key): (PartitionHandle, u64),
) -> TenantHandle {
    let Some(key) = keys.order().chain_key(key) else { return UNNAMED };
    let staged = || keys.last_of_key((partition, key)).map(|last| table.tenant(last));
    table.partitions[partition].index.tenant_of_key(key).or_else(staged).unwrap_or(UNNAMED)
}
