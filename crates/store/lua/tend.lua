-- Check the prioritizer's token, and revoke the claims of silent workers. Safe to repeat. From
-- then on their outcomes are refused, since their session is gone.
--
-- ARGV   token, lease in ms
-- Reply  time, 1 (go on) | 0 (reload, nothing written), how many claims were revoked
local token, lease = arg(), number()
if call('HGET', STATE, 'token') ~= token or not intact() then
  return { micros, 0, 0 }
end
if pulse(lease) > now then
  return { micros, 1, 0 }
end

local silent, sessions = nil, call('HGETALL', SESSIONS)
for i = 1, #sessions, 2 do
  if sessions[i] ~= '' and select(2, struct.unpack('<dd', sessions[i + 1])) < now then
    silent = silent or {}
    silent[sessions[i]] = true
    call('HDEL', SESSIONS, sessions[i])
  end
end

local revoked = 0
for _, field in ipairs(silent and call('HKEYS', CLAIMS) or {}) do
  local id, session = string.match(field, '^c((%x+):.*)')
  if silent[session] then
    local run, reported = unpack(call('HMGET', CLAIMS, field, 'r' .. id))
    tell('revoked', run, 'reported', reported or '')
    call('HDEL', CLAIMS, field, 'r' .. id)
    revoked = revoked + 1
  end
end
return { micros, 1, revoked }
