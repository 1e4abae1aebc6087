-- Open partitions for the ingestors, at the unfinished offsets that the committer has just
-- committed to Kafka. A generation is a partition's life between two seeks. A partition whose
-- generation is not the expected one is left alone, since another committer has opened it
-- meanwhile. Safe to repeat.
--
-- ARGV   the token of the committer's round or "", the event for a loss of state or "", count,
--        then for each: partition, expected generation or "", generation, epoch, cursor, progress,
--        staging event, the restored state or ""
-- Reply  time, how many were opened
local round = arg()
-- If Redis was emptied during the round, it also lacks the pauses that the round has restored.
if round ~= '' and call('HGET', OWNER, 'round') ~= round then return { micros, 0 } end
if not is_intact() then
  wipe()
end

-- A new state is as good as checked on this server, but not on one that takes over from it.
if call('HEXISTS', STATE, 'checked_on') == 0 then call('HSET', STATE, 'checked_on', server_id()) end

local opened, loss = 0, arg()
if loss ~= '' then
  post_event('unsettled', loss)
end
for _ = 1, number() do
  local name, expected, generation, epoch = arg(), arg(), arg(), arg()
  local cursor, progress, event, restored = arg(), arg(), arg(), arg()
  local found, found_epoch = unpack(call('HMGET', CURSORS, 'g' .. name, 'o' .. name))
  if found_epoch ~= epoch and (found or '') == expected then
    call('HSET', CURSORS, 'g' .. name, generation, 'o' .. name, epoch, 't' .. name, epoch,
      'c' .. name, cursor, 'e' .. name, event)
    if restored == '' then call('HDEL', RESTORED, name) else call('HSET', RESTORED, name, restored) end
    call('HSET', PROGRESS, name, progress)
    post_event('staged', event)
    if found or restored ~= '' then
      -- When the prioritizer reloads, it drops the old epoch's batches and pages, which are void, and
      -- reads the restored state.
      force_reload()
    end
    opened = opened + 1
  end
end
call('XADD', ROOM, 'MAXLEN', 1, '*', '', '')
return { micros, opened }
