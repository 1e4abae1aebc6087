-- `src/script.rs` puts this before every script but the heartbeat, which gives up its lease instead.
if is_too_old then return { 'format', format } end
