<?xml version="1.0" encoding="UTF-8"?>
<!-- Fast DDS gives each sender 512 kB of shared memory. A larger image overwrites its own first parts, which then
     have to be sent again. This adds a segment that holds two 1080p frames, and leaves the network settings alone. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>room_for_images</transport_id>
      <type>SHM</type>
      <segment_size>16777216</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="sysuq_ros" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>room_for_images</transport_id>
      </userTransports>
    </rtps>
  </participant>
</profiles>
