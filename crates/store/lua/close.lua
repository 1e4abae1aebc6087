-- Remove the state of partitions whose topic was deleted, on behalf of the committer. A partition
-- that still has batches is left alone. Safe to repeat.
--
-- KEYS   confirmed (hash)
-- ARGV   count, then the partitions
-- Reply  time, how many were removed
local confirmed, has_batches, closed = key(), {}, 0
for _, field in ipairs(call('HKEYS', USAGE)) do
  has_batches[string.match(field, '^.(%S+) ') or ''] = true
end
for _ = 1, number() do
  local name = arg()
  if not has_batches[name] then
    call('HDEL', CURSORS, 'g' .. name, 'o' .. name, 't' .. name, 'c' .. name, 'e' .. name)
    call('HDEL', PROGRESS, name)
    call('HDEL', RESTORED, name)
    call('HDEL', confirmed, name)
    closed = closed + 1
  end
end
if closed > 0 and is_intact() then
  force_reload()
end
return { micros, closed }
