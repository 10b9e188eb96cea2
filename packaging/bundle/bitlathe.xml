<?xml version="1.0" encoding="UTF-8"?>
<mime-info xmlns="http://www.freedesktop.org/standards/shared-mime-info">
  <mime-type type="application/x-bitlathe">
    <comment>bitlathe project</comment>
    <sub-class-of type="text/plain"/>
    <icon name="bitlathe"/>
    <glob pattern="*.bitlathe"/>
  </mime-type>
</mime-info>
