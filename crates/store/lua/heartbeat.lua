-- Record that a process is alive and, for a service with only one active copy, take or renew that
-- service's lease. Safe to repeat.
--
-- KEYS   processes (hash), the role's lease
-- ARGV   process id, lease in ms, "serve" | "lead" | "renew" (lead, but only if the lease has never
--        been lost) | "leave", the process record
-- Reply  time, 1 if it holds the lease
local processes, lease_key = key(), key()
local id, lease, mode, record = arg(), number(), arg(), arg()

note_alive(lease)
local holds = call('GET', lease_key) == id
if holds and (mode == 'leave' or is_too_old) then call('DEL', lease_key) end
if mode == 'leave' then
  call('HDEL', processes, id)
  return { micros, 0 }
end
if call('HSET', processes, id, struct.pack('<d', now + lease) .. record) == 1 then
  -- A process's first heartbeat removes the records of processes whose lease has expired.
  local all = call('HGETALL', processes)
  for i = 1, #all, 2 do
    if struct.unpack('<d', all[i + 1]) < now then
      call('HDEL', processes, all[i])
    end
  end
end
local contends = not is_too_old and (mode == 'lead' or (mode == 'renew' and holds))
return { micros, contends and acquire_lease(lease_key, id, lease) and 1 or 0 }
