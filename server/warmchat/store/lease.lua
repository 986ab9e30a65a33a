-- Returns the milliseconds left of a session's lease. If ARGV[1] holds it, it is first set to ARGV[2] of them.
local held = redis.call('HMGET', KEYS[1], 'writer', 'lease')
local clock = redis.call('TIME')
local now, lease = clock[1] * 1000 + math.floor(clock[2] / 1000), tonumber(held[2]) or 0
if held[1] == ARGV[1] and lease > now then
  -- An ended lease is long past, so that a clock that is put back cannot revive it.
  lease = ARGV[2] == '0' and 1 or now + ARGV[2]
  redis.call('HSET', KEYS[1], 'lease', lease)
end
return math.max(0, lease - now)
