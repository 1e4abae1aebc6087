-- Open partitions for the ingestors, at the unfinished offsets that the committer has just
-- committed to Kafka. A generation is a partition's life between two seeks. A partition whose
-- generation is not the expected one is left alone, since another committer has opened it
-- meanwhile. Safe to repeat.
--
-- ARGV   the event for a loss of state or "", count, then for each: partition,
--        expected generation or "", generation, epoch, cursors, progress, staging event
-- Reply  time, how many were opened
if not is_intact() then
  wipe()
end

local opened, loss = 0, arg()
if loss ~= '' then
  post_event('unsettled', loss)
end
for _ = 1, number() do
  local name, expected, generation, epoch = arg(), arg(), arg(), arg()
  local cursors, progress, event = arg(), arg(), arg()
  local found, found_epoch = unpack(call('HMGET', CURSORS, 'g' .. name, 'o' .. name))
  if found_epoch ~= epoch and (found or '') == expected then
    call('HSET', CURSORS, 'g' .. name, generation, 'o' .. name, epoch, 't' .. name, epoch,
      'c' .. name, cursors, 'e' .. name, event)
    call('HDEL', CURSORS, 'l' .. name)
    call('HSET', PROGRESS, name, progress)
    post_event('staged', event)
    if found then
      -- The batches staged under the old epoch are void. The prioritizer drops them when it
      -- reloads.
      force_reload()
    end
    opened = opened + 1
  end
end
call('XADD', ROOM, 'MAXLEN', 1, '*', '', '')
return { micros, opened }
