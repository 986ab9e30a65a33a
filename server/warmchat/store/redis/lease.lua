-- Returns the milliseconds left on a session's lease. If the writer ARGV[1] holds an unexpired lease, it is first set to
-- expire in ARGV[2] milliseconds. 0 releases it.
local held = redis.call('HMGET', KEYS[1], 'writer', 'lease')
local clock = redis.call('TIME')
local now, lease = clock[1] * 1000 + math.floor(clock[2] / 1000), tonumber(held[2]) or 0
if held[1] == ARGV[1] and lease > now then
  -- A released lease gets an expiry far in the past, so that setting the clock back cannot revive it.
  lease = ARGV[2] == '0' and 1 or now + ARGV[2]
  redis.call('HSET', KEYS[1], 'lease', lease)
end
return math.max(0, lease - now)
