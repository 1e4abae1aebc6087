-- The keys in which version 0.1.0 kept a queue, for the scripts that look for such a state or
-- migrate it. They come first among a script's own keys, in the order of `src/upgrade.rs`.
local old = {}
for _, name in ipairs({ 'state', 'cursors', 'progress', 'indexes', 'marks', 'usage', 'sessions', 'claims', 'runs',
  'lanes', 'inbox', 'trash', 'pauses', 'confirmed', 'notices', 'traces', 'scales', 'seeks', 'processes',
  'lease:committer', 'lease:prioritizer', 'lease:redrive' }) do
  old[name] = key()
end

-- After the migration `cursors` is no hash, and so the call fails and gives no number.
local old_cursors = not format and redis.pcall('HLEN', old.cursors)
local has_old_partitions = type(old_cursors) == 'number' and old_cursors > 1
local has_old_state = has_old_partitions
  or (type(old_cursors) == 'number' and call('HEXISTS', old.state, 'paused') + call('EXISTS', old.pauses) > 0)
